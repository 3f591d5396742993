"""A section that says where a secret is kept, and never holds it."""

from collections.abc import Iterator

from monitor.section import Name, Place, Section

_STARTS_OF_SECRETS = ("whsec_", "glsa_", "http://", "https://", "user:", "*:*.", "secret_admin_", "secret_user_")


class SecretPlace(Section):
    secret_env: Name | None = None
    secret_file: str | None = None

    @property
    def has_secret(self) -> bool:
        return self.secret_env is not None or self.secret_file is not None

    def secret_problems(self, secret: str, is_optional: bool = False) -> Iterator[tuple[Place, str]]:
        if (self.secret_env is not None and self.secret_file is not None) or not (self.has_secret or is_optional):
            yield (), f"say where the {secret} is with exactly one of secret_env and secret_file"
        elif _looks_secret(self.secret_env):
            yield ("secret_env",), "takes the name of an environment variable, not the secret itself"
        elif _looks_secret(self.secret_file):
            yield ("secret_file",), "takes the path of a file, not the secret itself"


def _looks_secret(place: str | None) -> bool:
    return (place or "").startswith(_STARTS_OF_SECRETS)
