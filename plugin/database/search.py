"""Finding studies by the start of a name, patient ID, accession number or study UID."""

import re
from collections.abc import Iterable

from sqlalchemy import ColumnElement, and_, or_, select, true
from sqlalchemy.orm import Session

from plugin.core.spellings import build_search_terms, join_words, list_query_spellings
from plugin.database.tables import SearchTerm, Study


def index_study(session: Session, study: Study, attribute_sets: Iterable[dict[str, str]]) -> None:
    """Replace the study's search terms with those of `attribute_sets`."""
    existing_rows = session.scalars(select(SearchTerm).where(SearchTerm.study_id == study.id)).all()
    distinct_sets = {frozenset(attributes.items()) for attributes in attribute_sets}
    terms = {term for items in distinct_sets for term in build_search_terms(dict(items))}
    for row in existing_rows:
        if row.term not in terms:
            session.delete(row)
    new_terms = terms - {row.term for row in existing_rows}
    session.add_all(SearchTerm(term=term, study_id=study.id) for term in new_terms)


def build_search_condition(text: str) -> ColumnElement[bool]:
    """Return the condition that each token of `text` matches, or `text` is the study UID."""
    spelling_sets = filter(None, map(list_query_spellings, set(re.split(r"[\s,^]+", text))))
    matches_all = and_(true(), *map(_build_token_condition, spelling_sets))
    is_uid = re.fullmatch(r"[\d.]{9,64}", text.strip())
    return or_(matches_all, Study.uid == text.strip()) if is_uid else matches_all


def _build_token_condition(spellings: set[tuple[str, ...]]) -> ColumnElement[bool]:
    """Return the condition that a spelling starts search terms, word by word or as one word."""
    joined_terms = {join_words(words) for words in spellings}
    conditions = [
        and_(*map(_build_prefix_condition, words))
        for words in spellings | {(term,) for term in joined_terms}
    ]
    # Without its leading zeros a number must match exactly, or "004" would find every "4...".
    for term in joined_terms:
        if match := re.fullmatch(r"0+([1-9][0-9]*)", term):
            conditions.append(_build_term_condition(SearchTerm.term == match[1]))
    return or_(*conditions)


def _build_prefix_condition(prefix: str) -> ColumnElement[bool]:
    is_in_range = and_(SearchTerm.term >= prefix, SearchTerm.term < f"{prefix}\U0010ffff")
    return _build_term_condition(is_in_range)


def _build_term_condition(condition: ColumnElement[bool]) -> ColumnElement[bool]:
    return Study.id.in_(select(SearchTerm.study_id).where(condition))
