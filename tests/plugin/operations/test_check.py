import pytest

from testkit.harness import ServiceHarness
from testkit.http_server import run_http_server
from testkit.processes import invoke_command


@pytest.mark.parametrize(
    ("status", "exit_code", "message"),
    [(200, 0, "issues an access token"), (401, 1, "client_secret")],
)
def test_check_requests_oauth_token(tmp_path, status, exit_code, message):
    def respond(request):
        return (status, {"access_token": "t0ken"}) if request.path == "/token" else (200, [])

    with run_http_server(respond) as url:
        oauth = {"token_url": f"{url}/token", "client_id": "antrum", "client_secret": "s3cret"}
        harness = ServiceHarness(tmp_path, None, [{"url": url, "oauth": oauth}])
        result = invoke_command("check", "--config", harness.config)
    assert (result.exit_code, message in result.stdout) == (exit_code, True), result.stdout
    assert "s3cret" not in result.output
    assert "t0ken" not in result.output
