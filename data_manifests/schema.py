"""Typed, strict reading of the TOML tables that users write."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from oodlake.errors import StudyError, suggest


def resolve_path(written: str | os.PathLike[str], base: Path) -> str:
    """An absolute path or a URL: `~` and `${VAR}` expand, and a relative path starts at `base`."""
    text = os.path.expandvars(os.fspath(written))
    if unset := re.search(r"\$\{(\w+)\}", text):
        raise ValueError(f"the environment variable {unset[1]} is not set")
    if "://" in text:
        return text
    return os.path.normpath(base.absolute() / Path(text).expanduser())


def _from_base(written: str, info: ValidationInfo) -> str:
    return resolve_path(written, (info.context or {}).get("base") or Path.cwd())


def _as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


#: A field that holds a path or URL. After parsing it is absolute.
PathOrUrl = Annotated[str, BeforeValidator(_as_text), AfterValidator(_from_base)]


class Description(BaseModel):
    """A table of known keys. An unknown key is an error that offers the nearest known one."""

    model_config = ConfigDict(frozen=True, defer_build=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, table: Any) -> Any:
        for key in table if isinstance(table, Mapping) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(str(key), cls.model_fields)}")
        return table

    @classmethod
    def parse(cls, table: Mapping[str, Any], where: str, base: Path | None = None) -> Self:
        """Checks `table`. Errors start with `where`, and relative paths at `base`."""
        try:
            return cls.model_validate(table, context={"base": base})
        except ValidationError as error:
            raise StudyError(f"{where}: {_explain(error, table)}") from None


def _explain(error: ValidationError, table: Mapping[str, Any]) -> str:
    # Of a union's complaints, one raised by our own checks, or else the deepest, says the most.
    problem = max(error.errors(), key=lambda e: (e["type"] == "value_error", len(e["loc"])))
    keys: list[str] = []
    value: Any = table
    for step in problem["loc"]:  # it also names union members, which mean nothing to a user
        if isinstance(value, Mapping) and step in value:
            keys.append(str(step))
            value = value[step]
    place = f"[{'.'.join(keys)}] " if keys else ""
    if problem["type"] == "missing":
        return f"{place}lacks the key {problem['loc'][-1]!r}."
    if problem["type"] == "value_error":
        return place + problem["msg"].removeprefix("Value error, ")
    return f"{place}{problem['msg']}, not {problem['input']!r}."


def read_toml(path: Path) -> dict[str, Any]:
    """The tables of a TOML file."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise StudyError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StudyError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise StudyError(f"{path} is not valid TOML: {error}.") from None
