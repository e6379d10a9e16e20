"""What an Offload says about itself.

The fields are those of spillway/stats.h, memory_report.h and plan.h, which explain each, and are in
their order. Sizes are in bytes.
"""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Role: TypeAlias = Literal["parameter", "gradient", "optimizer_state", "activation"]


@dataclass(frozen=True)
class Traffic:
    """What one tier has served and moved."""

    hits: int
    bytes_in: int
    bytes_out: int


@dataclass(frozen=True)
class TierStats:
    """What one tier holds."""

    budget_bytes: int
    used_bytes: int
    peak_bytes: int
    bytes_by_role: dict[Role, int]
    traffic_by_role: dict[Role, Traffic]


@dataclass(frozen=True)
class Stalls:
    """Time that callers spent waiting, by what they waited for."""

    count: int
    disk_seconds: float
    host_seconds: float
    update_seconds: float
    device_seconds: float
    rank_seconds: float

    @property
    def seconds(self) -> float:
        own = self.disk_seconds + self.host_seconds + self.update_seconds + self.device_seconds
        return own + self.rank_seconds


@dataclass(frozen=True)
class TensorStalls:
    name: str
    stalls: Stalls


@dataclass(frozen=True)
class Stats:
    """Counters run from the creation of the Offload."""

    device: TierStats
    host: TierStats
    disk: TierStats
    disk_read_bytes: int
    disk_written_bytes: int
    demand_read_bytes: int
    uploaded_bytes: int
    demand_uploaded_bytes: int
    downloaded_bytes: int
    relocated_bytes: int
    sent_bytes: int
    received_bytes: int
    stalls: Stalls
    stalls_by_role: dict[Role, Stalls]
    stalls_by_tensor: list[TensorStalls]
    steps: int
    skipped_steps: int
    chunk_bytes: int
    prefetch_depth_bytes: int
    pinned_bytes: int
    device_name: str
    io_backend: str
    direct_io: bool
    simd: str
    disk_refuses_writes: bool
    log_length: int
    log_bytes: int
    logged_elements: int
    replayed_elements: int
    updated_elements: int
    ahead_elements: int
    guessed_steps: int
    wrong_guesses: int
    group_size: int
    in_place_bytes: int


@dataclass(frozen=True)
class Holder:
    """All tensors of one name and role."""

    name: str
    role: Role
    bytes: int


@dataclass(frozen=True)
class TierReport(TierStats):
    limit_bytes: int
    outside_bytes: int
    largest: list[Holder]


@dataclass(frozen=True)
class MemoryReport:
    """What holds the memory of each tier at one moment. Print it to read it."""

    device: TierReport
    host: TierReport
    disk: TierReport
    saved_outside: list[Holder]
    warnings: list[str]
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


@dataclass(frozen=True)
class TierPlan:
    peak_bytes: int
    bytes_by_role: dict[Role, int]
    outside_bytes: int
    total_bytes: int
    min_budget: int
    min_limit: int


@dataclass(frozen=True)
class Plan:
    """What a dry run says about the run to come. Print it to read it."""

    fits: bool
    problem: str
    device: TierPlan
    host: TierPlan
    disk: TierPlan
    step_seconds: float
    disk_read_bytes: int
    disk_written_bytes: int
    terabytes_written_per_day: float
    log_length: int
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text
