"""The keys of a model's config that describe an experiment."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field


class ExperimentSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    split: dict[str, Annotated[float, Field(ge=0)]] | None = Field(None, description="Each arm's share of traffic.")

    def check_arms(self, arms: set[str]) -> None:
        """Raises ValueError when an arm is named that no backend belongs to."""
        if unknown := set(self.split or ()) - arms:
            raise ValueError(f"`split` names {', '.join(sorted(unknown))}, but the arms are {', '.join(sorted(arms))}")
