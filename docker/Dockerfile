# From the project's root: docker build -f docker/Dockerfile --target gateway|cpu|migraphx .
# AMD's MIGraphX wheels need Python 3.12.
FROM python:3.12-slim-trixie AS source
RUN pip install --no-cache-dir uv==0.14.0
WORKDIR /src
COPY . .

FROM python:3.12-slim-trixie AS runtime
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/gateway gateway
ENV PATH=/opt/gateway/bin:$PATH \
    GATEWAY_STATE_DIR=/var/lib/gateway/state \
    GATEWAY_CACHE_DIR=/var/lib/gateway/cache \
    HF_HOME=/var/lib/gateway/huggingface
WORKDIR /var/lib/gateway
VOLUME /var/lib/gateway
USER 10001:10001
EXPOSE 8000
# The start period is for a launched engine, which may have to download its model.
HEALTHCHECK --interval=10s --start-period=30m \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000, timeout=5); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["gateway"]

# The ONNX engine on an AMD GPU. It has never run on one.
FROM source AS migraphx-build
ARG GPU_TARGET=gfx942
RUN docker/install.sh migraphx /opt/gateway

FROM runtime AS migraphx
USER root
# MIGraphX compiles its kernels at run time, and needs the C++ headers for that.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libatomic1 libgomp1 libnuma1 libquadmath0 libstdc++-14-dev \
    && rm -rf /var/lib/apt/lists/*
USER 10001:10001
COPY --from=migraphx-build /opt/gateway /opt/gateway
ARG SITE=/opt/gateway/lib/python3.12/site-packages
ENV LD_LIBRARY_PATH=$SITE/_rocm_sdk_core/lib:$SITE/_rocm_sdk_libraries/lib:$SITE/migraphx_libs:$SITE/onnxruntime/capi
# Naming the provider makes it an error, and not a slow CPU run, when the GPU cannot be used.
CMD ["engine", "onnx", "HuggingFaceTB/SmolLM2-135M-Instruct", "--served-model-name", "llama", "--provider", "migraphx", "--host", "0.0.0.0", "--port", "8000"]

# The gateway with the ONNX engine. It serves the default model, which it downloads at first start.
FROM source AS cpu-build
RUN docker/install.sh cpu /opt/gateway

FROM runtime AS cpu
COPY --from=cpu-build /opt/gateway /opt/gateway
CMD ["serve", "--host", "0.0.0.0"]

# The gateway alone, for engines that run elsewhere.
FROM source AS gateway-build
RUN docker/install.sh gateway /opt/gateway

FROM runtime AS gateway
COPY --from=gateway-build /opt/gateway /opt/gateway
CMD ["serve", "--host", "0.0.0.0", "--config", "/etc/gateway/gateway.yaml"]
