import pytest

from dicom_listener.header import CodedEntry
from dicom_listener.undecoded_text import escape_bytes
from plugin.core.settings import RoutingRule
from plugin.database.tables import RoutingDecision
from plugin.pipeline.routing import route_image


@pytest.mark.parametrize(
    ("modality", "body_part", "description", "expected"),
    [
        ("ES", "STOMACH", "", RoutingDecision.GASTROSCOPY),
        ("ES", "Esophagus, stomach and duodenum", "", RoutingDecision.GASTROSCOPY),
        ("ES", "", "ÖGD", RoutingDecision.GASTROSCOPY),
        ("ES", "", "Upper GI endoscopy", RoutingDecision.GASTROSCOPY),
        ("ES", "", "transnasal gastroscopy", RoutingDecision.GASTROSCOPY),
        ("ES", "ABDOMEN", "Gastroskopie", RoutingDecision.GASTROSCOPY),
        ("ES", "", "Gastroscopy and colonoscopy", RoutingDecision.GASTROSCOPY),
        ("ES", "", "Gastroscopy and colonoscopy | Colonoscopy", RoutingDecision.OTHER_ORGAN),
        ("ES", "", "Gastroscopy and colonoscopy | EGD", RoutingDecision.GASTROSCOPY),
        ("ES", "", "Colonoscopy | Gastroscopy", RoutingDecision.GASTROSCOPY),
        ("ES", "", "Upper and lower GI endoscopy", RoutingDecision.UNSTATED),
        ("ES", "", "Gastro- und Koloskopie", RoutingDecision.UNSTATED),
        ("ES", "", "Colonoscopy + gastro", RoutingDecision.UNSTATED),
        ("ES", "", "Gastroenterology: colonoscopy", RoutingDecision.OTHER_ORGAN),
        ("ES", "", "Lower gastrointestinal endoscopy", RoutingDecision.OTHER_ORGAN),
        ("ES", "COLON", "Gastroscopy", RoutingDecision.OTHER_ORGAN),
        ("ES", "KNEE", "", RoutingDecision.OTHER_ORGAN),
        ("ES", "", "CYSTOSCOPY", RoutingDecision.OTHER_ORGAN),
        ("ES", "", "", RoutingDecision.UNSTATED),
        ("ES", "UNKNOWN", "Endoscopy, corrected", RoutingDecision.UNSTATED),
        ("ES", "", "Colonoscopy for epigastric pain", RoutingDecision.OTHER_ORGAN),
        ("ES", "", "Colonoscopy for stomach cramps", RoutingDecision.OTHER_ORGAN),
        ("ES", "", "Laparoscopic gastric bypass", RoutingDecision.OTHER_ORGAN),
        ("ES", "", "Laparoscopy | Stomach", RoutingDecision.OTHER_ORGAN),
        ("ES", "", "maxillary antrum", RoutingDecision.OTHER_ORGAN),
        ("ES", "MAXILLARY ANTRUM", "", RoutingDecision.OTHER_ORGAN),
        ("ES", "", "Colonoscopy, no gastroscopy", RoutingDecision.OTHER_ORGAN),
        ("ES", "", "Colonoscopy after normal EGD", RoutingDecision.OTHER_ORGAN),
        ("ES", "", "Colonoscopy (gastroscopy cancelled)", RoutingDecision.OTHER_ORGAN),
        ("ES", "", "Gastroscopy after laparoscopic bypass", RoutingDecision.GASTROSCOPY),
        ("ES", "", "Colonoscopy without sedation and EGD", RoutingDecision.GASTROSCOPY),
        ("ES", "", "Colonoscopy w/o biopsy / EGD", RoutingDecision.GASTROSCOPY),
        ("ES", "", "Coloscopie sans AG et gastroscopie", RoutingDecision.GASTROSCOPY),
        ("ES", "", "Endoscopia digestiva alta y colonoscopia", RoutingDecision.GASTROSCOPY),
        ("ES", "", "Colonoscopy and transnasal endoscopy", RoutingDecision.UNSTATED),
        ("ES", "", "Upper GI bleed - colonoscopy", RoutingDecision.OTHER_ORGAN),
        ("ES", "ABDOMENPELVIS", "Gastroscopy", RoutingDecision.GASTROSCOPY),
        ("ES", "", "EGD | Pharynx", RoutingDecision.GASTROSCOPY),
        ("ES", "", "Stomach", RoutingDecision.GASTROSCOPY),
        ("ES", "DUODENUM", "胃镜", RoutingDecision.GASTROSCOPY),
        ("ES", "", "\\326GD", RoutingDecision.GASTROSCOPY),
        ("ES", "", "Colonoscopy for anaemia and gastroscopy", RoutingDecision.UNSTATED),
        ("ES", "", "Endoscopy and colonoscopy", RoutingDecision.UNSTATED),
        ("ES", "", "Endoscopy for rectal bleeding", RoutingDecision.UNSTATED),
        ("ES", "", "Stomach and colon", RoutingDecision.UNSTATED),
        ("ES", "", "H. pylori colonization", RoutingDecision.UNSTATED),
        ("ES", "", "Gastric emptying", RoutingDecision.UNSTATED),
        ("ES", "ESOPHAGUS", "", RoutingDecision.UNSTATED),
        ("ES", "ZOLADEK", "", RoutingDecision.UNSTATED),
        ("OT", "", "", RoutingDecision.UNSTATED),
        ("CT", "STOMACH", "", RoutingDecision.IGNORED),
    ],
)
def test_route_image_without_rules_follows_only_clear_statements(
    modality, body_part, description, expected
):
    assert route_image([], "PACS", modality, body_part, description) is expected


def test_first_matching_rule_decides():
    rules = [
        RoutingRule(action="ignore", description="*teaching*"),
        RoutingRule(action="analyse", caller="room?", body_part="ESOPHAGUS"),
        RoutingRule(action="decide", modality="es"),
        RoutingRule(action="ignore"),
    ]
    assert (
        route_image(rules, "ROOM1", "ES", "ESOPHAGUS", "EGD | Teaching file")
        is RoutingDecision.IGNORED
    )
    assert route_image(rules, "ROOM1", "ES", "ESOPHAGUS", "") is RoutingDecision.GASTROSCOPY
    assert route_image(rules, "PACS", "ES", "ESOPHAGUS", "") is RoutingDecision.UNSTATED
    assert route_image(rules, "PACS", "OT", "STOMACH", "") is RoutingDecision.IGNORED


@pytest.mark.parametrize("argument", ["region_codes", "procedure_codes"])
@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ([("SCT", "110861005", "Przełyk, żołądek i dwunastnica")], RoutingDecision.GASTROSCOPY),
        ([("SRT", "T-DD163", "Colon")], RoutingDecision.GASTROSCOPY),
        ([("SCT", "71854001", "Stomach")], RoutingDecision.OTHER_ORGAN),
        ([("SCT", "818981001", "Colon")], RoutingDecision.UNSTATED),
        ([("SCT", "73761001", ""), ("SCT", "76009000", "")], RoutingDecision.GASTROSCOPY),
        ([("99LOCAL", "71854001", "Gastroscopy")], RoutingDecision.GASTROSCOPY),
        ([("99LOCAL", "1", "Colonoscopy")], RoutingDecision.OTHER_ORGAN),
        ([("99LOCAL", "1", "Żołądek")], RoutingDecision.UNSTATED),
    ],
)
def test_route_image_reads_meaning_only_of_unknown_code(argument, codes, expected):
    entries = [CodedEntry(*code) for code in codes]
    assert route_image([], "PACS", "ES", "", "", **{argument: entries}) is expected


def test_rule_matches_code_meaning():
    rules = [RoutingRule(action="analyse", body_part="colon")]
    codes = [CodedEntry("SCT", "71854001", "Colon")]
    assert route_image(rules, "", "ES", "", "", region_codes=codes) is RoutingDecision.GASTROSCOPY


def test_route_image_decodes_description_in_character_set():
    description = escape_bytes("胃镜".encode("gb18030"))
    decision = route_image([], "PACS", "ES", "", description, character_set="GB18030")
    assert decision is RoutingDecision.GASTROSCOPY
