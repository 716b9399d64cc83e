"""What the daemon says of versions and contributions."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar


@dataclass(frozen=True, eq=False)
class VersionRef:
    """Versions are equal when their ids are, whatever else is known of them."""

    seq: int
    id: str

    def __eq__(self, other: object) -> bool:
        return self.id == other.id if isinstance(other, VersionRef) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.id)


Strategy = Literal["contributor-mean", "fedavg", "median", "trimmed-mean"]


@dataclass(frozen=True)
class Contributor:
    """A contribution, as a round or a merge lists it."""

    id: str
    learner: str
    samples: float
    staleness: int | None
    """How many versions with other weights came after its base. None if the merge did not record it."""
    metrics: dict[str, float]
    lossy: bool


@dataclass(frozen=True)
class Merge:
    strategy: Strategy
    contributors: list[Contributor]
    merged_elements: int
    norm: float
    outer: dict[str, float] | None
    """The outer optimiser's `lr` and `momentum`, unless the round was a plain one."""
    state: Literal["carried", "afresh"] | None
    """Whether its momentum and remainders went on from the merge before, if it has any."""


@dataclass(frozen=True, eq=False)
class Version(VersionRef):
    model: str
    kind: Literal["publish", "merge", "rollback"]
    step: int | None
    parent: str | None = field(repr=False)
    author: str = field(repr=False)
    time: str = field(repr=False)
    metadata: dict[str, str] = field(repr=False)
    checksum: str = field(repr=False)
    bytes: int = field(repr=False)
    """What an up-to-date follower's daemon fetches."""
    model_bytes: int = field(repr=False)
    changed_elements: int | None = field(repr=False)
    """None for a whole copy."""
    files: list[str] = field(repr=False)
    merge: Merge | None = field(default=None, repr=False, kw_only=True)
    restores: VersionRef | None = field(default=None, repr=False, kw_only=True)
    """The version whose weights a rollback brought back."""
    resumes: VersionRef | None = field(default=None, repr=False, kw_only=True)
    """The version that its run went back to. The `seq` is 0 if it started over."""


@dataclass(frozen=True, eq=False)
class Logged(Version):
    retained: bool = field(repr=False)
    pins: list[str] = field(repr=False)
    channels: list[str] = field(repr=False, default_factory=list)
    promotions: list[dict[str, str]] = field(repr=False, default_factory=list)
    """Each has `channel`, `by` and `time`."""


@dataclass(frozen=True, eq=False)
class Published(Version):
    acks: list[dict[str, Any]] = field(repr=False)
    missing: list[str] = field(repr=False)
    """After a partial publish: the head's tensors that were not given."""
    unexpected: list[str] = field(repr=False)
    """After a partial publish: the given tensors that the head lacks."""
    superseded: list[VersionRef] = field(repr=False)
    """This node's versions that have lost a fork since its last publish."""


@dataclass(frozen=True, eq=False)
class Loaded(Version):
    unwritten: list[str] = field(repr=False)
    """After a partial load: the caller's tensors that the version lacks."""
    unused: list[str] = field(repr=False)
    """The version's tensors, of the files that were read, that the caller has no place for."""


@dataclass(frozen=True)
class Contribution:
    id: str
    bytes: int
    status: Literal["queued", "received", "merged"]
    version: VersionRef | None
    """The version that lists it, once merged."""
    lossy: bool = False
    """Only its largest changes were sent, as the policy's `top_k` asks."""


@dataclass(frozen=True)
class Policy:
    """How a model's rounds are merged. Durations are in seconds."""

    quorum: int | None
    minimum: int
    deadline: float
    grace: float
    strategy: Strategy
    trim: float
    max_staleness: int
    stale_weight: float
    max_norm: float | None
    exclude: list[str]
    buffers: list[str]
    top_k: float | None
    top_k_decay: float
    outer_lr: float
    outer_momentum: float
    outer_warmup: int
    writers: list[str]
    takeover: float


DURATIONS = ("deadline", "grace", "takeover")


@dataclass(frozen=True)
class Round:
    policy: Policy = field(repr=False)
    writer: str | None
    """The writer that will merge, if one is in reach."""
    base: VersionRef | None
    quorum: int
    contributions: list[Contributor]
    missing: list[str]
    refused: list[dict[str, str]]
    """The learners whose last work for it was refused. Each has `learner`, `code` and `message`."""
    closes_at: str | None
    """ISO 8601. None before the first contribution."""


@dataclass(frozen=True, eq=False)
class Promoted(Version):
    channel: str
    previous: VersionRef | None = field(repr=False)
    """Where the channel pointed before."""
    acks: list[dict[str, Any]] = field(repr=False)


@dataclass(frozen=True)
class Promotion:
    version: VersionRef | None
    """None where the channel was cleared."""
    by: str
    time: str


@dataclass(frozen=True)
class Channel:
    name: str
    version: VersionRef | None
    promotions: list[Promotion] = field(repr=False)
    """The last 32, newest first."""


@dataclass(frozen=True)
class Deleted:
    model: str
    last: VersionRef
    pins: list[str]
    """This node's pins, whose versions stay."""


V = TypeVar("V", bound=VersionRef)


def camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.title() for word in rest)


def _values(kind: type, json: dict[str, Any]) -> dict[str, Any]:
    return {each.name: json.get(camel_case(each.name)) for each in fields(kind)}


def _contributors(listed: list[dict[str, Any]]) -> list[Contributor]:
    return [Contributor(**_values(Contributor, {"metrics": {}, "lossy": False} | each)) for each in listed]


def parse_version(kind: type[V], json: dict[str, Any]) -> V:
    values = _values(kind, json)
    if values.get("step") is not None:
        values["step"] = int(values["step"])
    if merge := values.get("merge"):
        values["merge"] = Merge(**_values(Merge, merge | {"contributors": _contributors(merge["contributors"])}))
    for name in ("restores", "resumes", "previous"):
        if values.get(name):
            values[name] = parse_version(VersionRef, values[name])
    if values.get("superseded"):
        values["superseded"] = [parse_version(VersionRef, lost) for lost in values["superseded"]]
    return kind(**values)


def parse_contribution(json: dict[str, Any]) -> Contribution:
    version = parse_version(VersionRef, json["version"]) if json.get("version") else None
    return Contribution(json["id"], json["bytes"], json["status"], version, json.get("lossy", False))


def parse_policy(json: dict[str, Any]) -> Policy:
    return Policy(**_values(Policy, json) | {name: json.get(name, 0) / 1000 for name in DURATIONS})


def parse_round(json: dict[str, Any]) -> Round:
    parts = {
        "policy": parse_policy(json["policy"]),
        "base": json["base"] and parse_version(VersionRef, json["base"]),
        "contributions": _contributors(json["contributions"]),
    }
    return Round(**_values(Round, json | parts))
