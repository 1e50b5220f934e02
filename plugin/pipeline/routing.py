"""Deciding which images are analysed. Modality ES also covers colon, bronchus, bladder and knee.

Only a clear statement decides. Anything else is UNSTATED, and left to the frame classifier.
"""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from dicom_listener.header import CodedEntry
from dicom_listener.undecoded_text import decode_text
from plugin.core.settings import RoutingRule
from plugin.database.tables import RoutingDecision
from plugin.pipeline.routing_codes import find_code_decision

_MODALITIES = {"ES", "OT", "XC", "SC", ""}

# Stems, so that they also match the usual European spellings. "Gastro" alone is a department.
_GASTROSCOPY = re.compile(
    r"gastros[ck]op|gastro[- ]?duodenos|magenspiegel|гастроскоп|[эф]гдс"
    r"|胃[镜鏡]|胃カメラ|胃[内內][视視]|上部消化管|위내시경"
    r"|\b(o?egds?|ogd|ögd|fogd|ugie?|ugitract)\b|digestiv[ae] (alta|haute)|上部[内內]"
    r"|upper[ -]?((gi|gastrointestinal)\b(?! (bleed|ha?em|sympt))|endosc|digest)"
)
_STOMACH = re.compile(r"stomach(?![ -]?(ache|pain))|\bmagen\b|est[oó]ma(c|go)\b|\bmaag\b|^胃$")
# Also in the names of other procedures and of symptoms, so no evidence of a gastroscopy.
_STOMACH_RELATED = re.compile(r"\bgastric|antrum|pylor|\bmagen|\bmaag|胃")
_COLON = re.compile(
    r"[ck]olon(?!i[sz])|[ck]olos[ck]op|sigmoid|\bre[ck]t(um|al(?! bleed)|o)|pro[ck]tos|\banos[ck]op"
    r"|lower[ -]?(gi\b|gastro)|large ?(bowel|intestine)|\bile(um|os)|大[腸肠]|대장|колоноскоп"
)
_OTHER_ORGAN = re.compile(
    r"\benteros[ck]op|ercp|cholang|bronch|laryn|rhinos|maxill|mastoid|\bsinus|\botos[ck]op"
    r"|[cz]ystos[ck]op|\bbladder|uret[eh]r|hysteros|[ck]olpos|arthros|\bknee|shoulder"
    r"|laparos|thora[ck]os|腹腔[镜鏡]|\bderm|\bskin\b|wound"
)
# Defined terms of Body Part Examined (PS3.16 L) that a description may use for other reasons.
_OTHER_BODY_PART = re.compile(
    r"anus|bileduct|biliary|cervix|uterus|vagina|kidney|\bpelvis|trachea|lung|pharynx|nose|joint"
    r"|spine|breast|\b(ear|eye|face|hip|arm|elbow|wrist|hand|leg|ankle|foot)\b"
)
_CONJUNCTION = r" ?[+&] ?| ?(?<!\b[whsr])/ ?| (?:and|und|en|et|y|e|with|mit) "
# Both procedures, of which only the colonoscopy is spelt out.
_BOTH_PROCEDURES = re.compile(
    r"(gastro|upper)[-/+&, ]*((and|und|en|et|y) )?((ileo-?)?[ck]olo|lower)"
    r"|([ck]olo\w*|lower)[-/+&, ]*((and|und|en|et|y) )?(gastro|upper)\b"
    rf"|(endos[ck]op|sophagos)[^,;:]*({_CONJUNCTION})[ck]olo"
    rf"|[ck]olo\w*({_CONJUNCTION})[^,;:]*(endos[ck]op|sophagos)"
)
# A procedure that was not done now, up to the end of its clause.
_NEGATION_OR_HISTORY = re.compile(
    r"\b(no(?! \d)|not|without|w/o|instead of|ohne|keine?|sans|sin|after|following|post"
    rf"|prior|previous|recent|history of|h/o|s/p|nach|z\. ?n\.) ((?!{_CONJUNCTION})[^,;:()])*"
    r"|(upper \w+ )?\w+ \(?(not (done|performed)|cancell?ed|declined|refused)\b"
)
_INDICATION = re.compile(r"\b(for|due to|because of|r/o|rule out|indication|bei|wegen|pour|por)\b")


def route_image(
    rules: Sequence[RoutingRule],
    calling_ae_title: str,
    modality: str,
    body_part: str,
    description: str,
    *,
    region_codes: Sequence[CodedEntry] = (),
    procedure_codes: Sequence[CodedEntry] = (),
    character_set: str = "",
) -> RoutingDecision:
    """Return the decision of the first matching rule or, without one, of the image's attributes.

    `description` holds the study's, step's and series' descriptions, joined by " | ". Undecoded
    text is read in `character_set`, or else as Latin-1: a wrong guess only fails to match.
    """
    descriptions = [decode_text(part, character_set) for part in description.split(" | ")]
    # Rules are written for the text that a sender uses, so they also match code meanings.
    rule_body_part = body_part or " ".join(decode_text(code.meaning) for code in region_codes)
    rule_descriptions = [*(decode_text(code.meaning) for code in procedure_codes), *descriptions]
    for rule in rules:
        if (
            _matches_pattern(rule.caller, calling_ae_title)
            and _matches_pattern(rule.modality, modality)
            and _matches_pattern(rule.body_part, rule_body_part)
            and any(_matches_pattern(rule.description, part) for part in rule_descriptions)
        ):
            if rule.action == "decide":
                break
            is_analysed = rule.action == "analyse"
            return RoutingDecision.GASTROSCOPY if is_analysed else RoutingDecision.IGNORED
    if modality.upper() not in _MODALITIES:
        return RoutingDecision.IGNORED
    # From the most specific attribute to the least: a study may cover a colonoscopy as well.
    region_decisions = [_route_body_part(body_part), *map(find_code_decision, region_codes)]
    return _combine_decisions(region_decisions) or _route_descriptions(
        [_join_unknown_meanings(region_codes), *reversed(descriptions)], procedure_codes
    )


def _matches_pattern(pattern: str, text: str) -> bool:
    return fnmatchcase(text.casefold(), pattern.casefold())


def _normalise_text(text: str) -> str:
    return text.casefold().replace("_", " ")


def _join_unknown_meanings(codes: Sequence[CodedEntry]) -> str:
    return "; ".join(decode_text(code.meaning) for code in codes if not find_code_decision(code))


def _combine_decisions(decisions: Sequence[RoutingDecision | None]) -> RoutingDecision | None:
    """Return GASTROSCOPY if it is among `decisions`, or else OTHER_ORGAN if that is, or None."""
    definite_decisions = (RoutingDecision.GASTROSCOPY, RoutingDecision.OTHER_ORGAN)
    return next((decision for decision in definite_decisions if decision in decisions), None)


def _route_body_part(body_part: str) -> RoutingDecision | None:
    text = _normalise_text(body_part)
    if _GASTROSCOPY.search(text) or _STOMACH.search(text):
        return RoutingDecision.GASTROSCOPY
    if _BOTH_PROCEDURES.search(text):
        return None
    if any(pattern.search(text) for pattern in (_COLON, _OTHER_ORGAN, _OTHER_BODY_PART)):
        return RoutingDecision.OTHER_ORGAN
    return RoutingDecision.GASTROSCOPY if _STOMACH_RELATED.search(text) else None


def _route_descriptions(
    descriptions: Sequence[str], procedure_codes: Sequence[CodedEntry]
) -> RoutingDecision:
    """Return the decision of the first description that names a procedure, or else of the codes."""
    code_decision = _combine_decisions([find_code_decision(code) for code in procedure_codes])
    names_stomach = may_include_stomach = False
    if code_decision is not RoutingDecision.GASTROSCOPY:
        descriptions = [*descriptions, _join_unknown_meanings(procedure_codes)]
    for description in descriptions:
        text = _NEGATION_OR_HISTORY.sub(" ", _normalise_text(description))
        procedure = _INDICATION.split(text, maxsplit=1)[0]
        if _GASTROSCOPY.search(procedure):
            return RoutingDecision.GASTROSCOPY
        if _GASTROSCOPY.search(text) or _BOTH_PROCEDURES.search(procedure):
            return RoutingDecision.UNSTATED
        names_stomach |= bool(_STOMACH.search(procedure))
        may_include_stomach |= names_stomach or bool(_STOMACH_RELATED.search(procedure))
        if _OTHER_ORGAN.search(procedure):
            return RoutingDecision.OTHER_ORGAN
        if _COLON.search(procedure):
            return RoutingDecision.UNSTATED if may_include_stomach else RoutingDecision.OTHER_ORGAN
    if code_decision is RoutingDecision.OTHER_ORGAN and may_include_stomach:
        return RoutingDecision.UNSTATED
    return code_decision or (
        RoutingDecision.GASTROSCOPY if names_stomach else RoutingDecision.UNSTATED
    )
