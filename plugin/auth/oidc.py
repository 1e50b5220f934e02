"""The authorisation code flow of OpenID Connect, with PKCE."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any, NamedTuple, Self
from urllib.parse import quote_plus

import requests
from authlib.common.urls import add_params_to_uri
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from authlib.oidc.core import CodeIDToken
from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import KeySet
from pydantic import BaseModel, ValidationError, field_validator

from dicom_listener.client.http_session import create_http_session, get_root_cause
from plugin.auth.passwords import LoginError
from plugin.core.oidc_settings import OidcConfig, validate_secure_url

_TIMEOUT_SECONDS = 10
_CLOCK_LEEWAY_SECONDS = 60
_ALGORITHMS = [f"{family}{size}" for family in ("RS", "PS", "ES") for size in (256, 384, 512)]


class ProviderMetadata(BaseModel):
    """The used part of a provider's discovery document."""

    issuer: str
    authorization_endpoint: str
    token_endpoint: str
    jwks_uri: str
    userinfo_endpoint: str | None = None

    @field_validator("*")
    @classmethod
    def _validate_url(cls, url: str | None) -> str | None:
        return url and validate_secure_url(url)


class FlowSecrets(NamedTuple):
    """The values that bind the provider's response to the browser that started the login."""

    state: str
    nonce: str
    code_verifier: str

    @classmethod
    def generate(cls) -> Self:
        return cls(*(secrets.token_urlsafe(32) for _ in cls._fields))


class OidcClient:
    """Makes the requests of one step of a login. Its methods raise LoginError."""

    def __init__(self, config: OidcConfig, http: requests.Session) -> None:
        self._config, self._http = config, http
        url = f"{config.issuer.rstrip('/')}/.well-known/openid-configuration"
        self._metadata = ProviderMetadata.model_validate(self._request_json("GET", url))
        if self._metadata.issuer != config.issuer:
            raise LoginError(
                f"The provider calls itself {self._metadata.issuer}, but the setting issuer is "
                f"{config.issuer}."
            )

    def build_authorisation_url(self, flow: FlowSecrets, max_age_seconds: int) -> str:
        """Return the provider's login URL. A login older than `max_age_seconds` is repeated."""
        parameters = {
            "response_type": "code",
            "client_id": self._config.client_id,
            "redirect_uri": self._config.redirect_url,
            "scope": self._config.scope,
            "state": flow.state,
            "nonce": flow.nonce,
            "code_challenge": create_s256_code_challenge(flow.code_verifier),
            "code_challenge_method": "S256",
            "max_age": str(max_age_seconds),  # which also makes auth_time a required claim
            **({} if max_age_seconds else {"prompt": "login"}),
        }
        url: str = add_params_to_uri(self._metadata.authorization_endpoint, parameters)
        return url

    def fetch_claims(self, code: str, flow: FlowSecrets) -> dict[str, Any]:
        """Redeem `code`, and return the claims of the verified ID token over those of userinfo."""
        config, secret = self._config, self._config.client_secret
        form = {
            "grant_type": "authorization_code",
            "code": code,
            "redirect_uri": config.redirect_url,
            "code_verifier": flow.code_verifier,
            "client_id": config.client_id,
        }
        # RFC 6749, 2.3.1: both parts are form-encoded.
        credentials = secret and (
            quote_plus(config.client_id),
            quote_plus(secret.get_secret_value()),
        )
        tokens = self._request_json(
            "POST", self._metadata.token_endpoint, data=form, auth=credentials
        )
        claims = self.verify_id_token(tokens.get("id_token", ""), flow.nonce)
        if self._metadata.userinfo_endpoint is None:
            return claims
        headers = {"Authorization": f"Bearer {tokens.get('access_token')}"}
        userinfo = self._request_json("GET", self._metadata.userinfo_endpoint, headers=headers)
        if userinfo.get("sub") != claims["sub"]:
            raise LoginError("The provider's userinfo is of another subject than its ID token.")
        return userinfo | claims

    def fetch_keys(self) -> KeySet:
        """Return the provider's current signing keys."""
        keys: Any = self._request_json("GET", self._metadata.jwks_uri)
        return KeySet.import_key_set(keys)

    def verify_id_token(self, id_token: str, nonce: str) -> dict[str, Any]:
        """Return the claims, after checking the signature, issuer, audience, times and `nonce`."""
        token = jwt.decode(id_token, self.fetch_keys(), _ALGORITHMS)
        options: dict[str, Any] = {
            "iss": {"essential": True, "value": self._config.issuer},
            "sub": {"essential": True},
            "aud": {"essential": True, "value": self._config.client_id},
        }
        parameters = {"nonce": nonce, "client_id": self._config.client_id}
        CodeIDToken(token.claims, token.header, options, parameters).validate(
            leeway=_CLOCK_LEEWAY_SECONDS
        )
        return token.claims

    def _request_json(self, method: str, url: str, **options: Any) -> dict[str, Any]:
        response = self._http.request(
            method, url, timeout=_TIMEOUT_SECONDS, allow_redirects=False, **options
        )
        is_json = "json" in response.headers.get("Content-Type", "")
        content = response.json() if is_json else None
        if not isinstance(content, dict):
            raise LoginError(
                f"{url} answered with HTTP {response.status_code}, and no JSON object."
            )
        if response.status_code != HTTPStatus.OK:
            raise LoginError(
                f"{url} answered with HTTP {response.status_code}: {content.get('error')}."
            )
        return content


@contextmanager
def open_oidc_client(config: OidcConfig) -> Iterator[OidcClient]:
    """Yield a client with the provider's current metadata. Failures are raised as LoginError."""
    try:
        with create_http_session(config.issuer, config.tls) as http:
            yield OidcClient(config, http)
    except requests.RequestException as error:
        raise LoginError(f"The provider cannot be reached: {get_root_cause(error)}") from error
    except ValidationError as error:
        detail = error.errors()[0]
        raise LoginError(
            f"The provider's {detail['loc'][0]} is invalid: {detail['msg']}"
        ) from error
    except JoseError as error:
        raise LoginError(f"The provider's ID token or keys are invalid: {error}") from error
