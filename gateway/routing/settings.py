"""The `routing:` section of a model's config."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class RoutingSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    policy: Literal["least-in-flight"] = Field("least-in-flight", description="How a backend is chosen.")
