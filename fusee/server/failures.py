"""An error as OpenAI's clients read it."""

from http import HTTPStatus
from typing import Any


class ApiError(Exception):
    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(status, message, field)
        self.status, self.field = status, field

    def __str__(self) -> str:
        return str(self.args[1])

    @property
    def body(self) -> dict[str, Any]:
        kind = HTTPStatus(self.status).phrase.replace(" ", "").removesuffix("Error") + "Error"
        return {"error": {"message": str(self), "type": kind, "param": self.field, "code": self.status}}
