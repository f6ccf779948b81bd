"""Bearer-token authorisation. A token is optional on loopback, and required elsewhere."""

import hmac
import ipaddress
from typing import Final, Literal

from rangeline.shared.errors import AccessError, ForbiddenError, InvalidInputError
from rangeline.shared.settings import Settings

type Role = Literal["sender", "operator"]

MIN_TOKEN_LENGTH: Final = 16


class TokenAuthorizer:
    """Checks tokens. The constructor raises `InvalidInputError` if `settings` are unsafe."""

    def __init__(self, settings: Settings) -> None:
        tokens: dict[Role, str | None] = {
            "operator": settings.token,
            "sender": settings.sender_token,
        }
        self._headers = {
            role: f"Bearer {token}".encode() for role, token in tokens.items() if token
        }
        if settings.token is None and (self._headers or not is_loopback(settings.host)):
            raise InvalidInputError(
                f"listening on {settings.host} with these settings needs RANGELINE_TOKEN. "
                "Generate one with `openssl rand -hex 24`."
            )
        if any(token and len(token) < MIN_TOKEN_LENGTH for token in tokens.values()):
            raise InvalidInputError(
                f"a token needs at least {MIN_TOKEN_LENGTH} characters, or it can be guessed. "
                "Generate one with `openssl rand -hex 24`."
            )

    @property
    def requires_token(self) -> bool:
        return bool(self._headers)

    def require_role(self, authorization: str, required_role: Role) -> None:
        """Raise unless the header value `authorization` has the token of `required_role`.

        An operator may also make a sender's calls. An unknown token raises `AccessError`, and an
        insufficient one `ForbiddenError`.
        """
        header = authorization.encode()
        roles = {
            role
            for role, expected in self._headers.items()
            if hmac.compare_digest(header, expected)
        }
        if not roles:
            raise AccessError(
                "the token is missing or wrong. Set RANGELINE_TOKEN, or send the metadata "
                "`authorization: Bearer TOKEN`."
            )
        if required_role == "operator" and required_role not in roles:
            raise ForbiddenError(
                "a sender's token does not permit this call. Use the server's RANGELINE_TOKEN."
            )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
