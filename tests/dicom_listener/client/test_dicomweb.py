from urllib.parse import parse_qs, urlsplit

import pytest

from dicom_listener.client.dicomweb import DicomWebClient
from dicom_listener.client.query_retrieve import open_query
from dicom_listener.config import PeerConfig
from dicom_listener.errors import InterruptedQueryError, QueryRefusedError, TruncatedQueryError
from testkit.http_server import run_http_server

MATCHES = [{"0020000D": {"vr": "UI", "Value": [f"1.{number}"]}} for number in range(5)]
WARNING = ("Warning", '299 pacs: "There are 3 additional results that can be requested"')


def search_studies(respond):
    with run_http_server(respond) as url:
        return DicomWebClient(PeerConfig(url=url)).search_resource("studies", {})


def test_search_follows_short_pages():
    def respond(request):
        offset = int(parse_qs(urlsplit(request.path).query)["offset"][0])
        return 200, MATCHES[offset : offset + 2], *[WARNING] * (offset + 2 < len(MATCHES))

    assert len(search_studies(respond)) == 5


@pytest.mark.parametrize(
    ("response", "match_count"),
    [((200, MATCHES[:2], WARNING), 2), ((200, MATCHES * 40), 200), ((413, {}), 0)],
)
def test_search_raises_when_pagination_cannot_complete(response, match_count):
    with pytest.raises(TruncatedQueryError) as raised:
        search_studies(lambda _: response)
    assert len(raised.value.matches) == match_count


def test_search_stops_at_page_without_new_match():
    pages = [MATCHES, MATCHES[::-1], []]
    with pytest.raises(InterruptedQueryError) as raised:
        search_studies(lambda _: (200, pages.pop(0)))
    assert len(raised.value.matches) == 5


def test_open_query_treats_http_401_as_refusal():
    with (
        run_http_server(lambda _: (401, {})) as url,
        pytest.raises(QueryRefusedError, match="HTTP 401"),
        open_query(PeerConfig(url=url), "ANTRUM") as find,
    ):
        find("STUDY", {})
