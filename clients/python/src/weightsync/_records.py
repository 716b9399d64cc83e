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


@dataclass(frozen=True, eq=False)
class Published(Version):
    acks: list[dict[str, Any]] = field(repr=False)
    missing: list[str] = field(repr=False)
    """After a partial publish: the head's tensors that were not given."""
    unexpected: list[str] = field(repr=False)
    """After a partial publish: the given tensors that the head lacks."""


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


V = TypeVar("V", bound=VersionRef)


def camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.title() for word in rest)


def parse_version(kind: type[V], json: dict[str, Any]) -> V:
    values: dict[str, Any] = {each.name: json.get(camel_case(each.name)) for each in fields(kind)}
    if values.get("step") is not None:
        values["step"] = int(values["step"])
    return kind(**values)


def parse_contribution(json: dict[str, Any]) -> Contribution:
    version = parse_version(VersionRef, json["version"]) if json.get("version") else None
    return Contribution(json["id"], json["bytes"], json["status"], version)
