"""Verification of ID tokens, which a correct provider never makes fail."""

import time

import pytest
from joserfc import jwt
from joserfc.jwk import ECKey, KeySet, OctKey

from plugin.auth.oidc import OidcClient, open_oidc_client
from plugin.auth.passwords import LoginError
from plugin.core.oidc_settings import OidcConfig

ISSUER = "http://127.0.0.1:1"
CONFIG = OidcConfig(
    issuer=ISSUER,
    client_id="antrum",
    redirect_url="https://antrum.invalid/login/oidc/callback",
    admin_groups=["pacs"],
)
KEY = ECKey.generate_key("P-256", {"kid": "1"})


@pytest.fixture
def verify_token(monkeypatch):
    endpoints = dict.fromkeys(
        ("issuer", "authorization_endpoint", "token_endpoint", "jwks_uri"), ISSUER
    )
    document = endpoints | KeySet([KEY]).as_dict()
    monkeypatch.setattr(OidcClient, "_request_json", lambda *_: document)

    def verify_token(algorithm="ES256", key=KEY, **changes):
        now = int(time.time())
        claims = {"iss": ISSUER, "sub": "u", "aud": "antrum", "nonce": "n", "iat": now}
        claims |= {"exp": now + 300, **changes}
        with open_oidc_client(CONFIG) as client:
            return client.verify_id_token(
                jwt.encode({"alg": algorithm, "kid": "1"}, claims, key), "n"
            )

    return verify_token


@pytest.mark.parametrize(
    "fault",
    [
        {"iss": "http://127.0.0.1:2"},
        {"aud": "other"},
        {"aud": ["antrum", "other"], "azp": "other"},
        {"nonce": "replayed"},
        {"exp": 1000},
        {"sub": ""},
        {"key": ECKey.generate_key("P-256")},
        {"algorithm": "HS256", "key": OctKey.generate_key()},
    ],
    ids=lambda fault: "-".join(fault),
)
def test_verify_id_token_rejects_fault(verify_token, fault):
    assert verify_token()["sub"] == "u"
    with pytest.raises(LoginError, match="invalid"):
        verify_token(**fault)
