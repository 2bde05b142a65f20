import msgspec


class GpuReading(msgspec.Struct, frozen=True, kw_only=True):
    """One GPU at one moment, whoever made it. What was not reported is None, never 0."""

    index: int
    vendor: str  # cuda or rocm
    name: str | None = None
    uuid: str | None = None
    utilization: float | None = None  # 0 to 1
    vram_used_bytes: int | None = None
    vram_total_bytes: int | None = None
    temperature_c: float | None = None
    power_w: float | None = None
    energy_j: float | None = None  # this and the ECC errors count up from the driver's start
    throttled: bool | None = None  # slowed by a power or heat limit
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None


def scaled(value: float | None, factor: float) -> float | None:
    return None if value is None else value * factor


def whole(value: float | None, factor: int = 1) -> int | None:
    return None if value is None else round(value * factor)
