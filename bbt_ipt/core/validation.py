"""The base of every validated record, and the one line that says what is wrong with one."""

from pydantic import BaseModel, ConfigDict, ValidationError


class Validated(BaseModel):
    """Strict, so that "256" is never taken for a number."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, defer_build=True)


def first_problem(error: ValidationError) -> str:
    """Such as "cost.seconds: Input should be a valid number"."""
    problem = error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ")
    return f"{'.'.join(map(str, problem['loc']))}: {message}" if problem["loc"] else message


def expectation(record: type[BaseModel], error: ValidationError) -> tuple[str, str | None]:
    """The first wrong field, and what its description asks for. None if the record has no such field."""
    name = str(error.errors()[0]["loc"][0])
    field = record.model_fields.get(name)
    return name, field and field.description
