"""What a server states about its engine, for `pipeline verify` to compare with a run's."""

from typing import Self

from pipeline.spec.base import Frozen
from pipeline.spec.plan import Plan


class EngineIdentity(Frozen, frozen=True):
    key: str | None  # None where the backend builds no engine
    dtype: str
    adapter: str | None  # a digest of its files, or its hub id and commit

    @classmethod
    def of(cls, plan: Plan) -> Self:
        return cls(plan.stages["build"].key, plan.engine.precision, plan.engine.checkpoint.adapter)
