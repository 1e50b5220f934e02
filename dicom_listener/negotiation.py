"""Selecting the transfer syntax of each proposed presentation context, and listing refused ones."""

from typing import NamedTuple, cast

from pydicom.uid import UID
from pynetdicom.association import Association
from pynetdicom.pdu_primitives import A_ASSOCIATE
from pynetdicom.presentation import PresentationContext

from dicom_listener.sop_classes import SYNTAXES_BY_CLASS

_TRANSFER_SYNTAXES_NOT_SUPPORTED = 4  # PS3.8 9.3.3.2
_MAX_LISTED_SYNTAXES = 4


class RefusedContext(NamedTuple):
    """A proposed presentation context that was not accepted."""

    class_uid: str
    syntax_uids: tuple[str, ...]
    """The first proposed transfer syntaxes if they caused the refusal, and otherwise empty."""

    def __str__(self) -> str:
        """Return the names and UIDs of what is not supported."""
        if not self.syntax_uids:
            return _describe_uid(self.class_uid)
        return f"{UID(self.class_uid).name} in {' or '.join(map(_describe_uid, self.syntax_uids))}"


def select_transfer_syntaxes(association: Association) -> None:
    """Reduce each proposed context to its first supported transfer syntax. Call on EVT_REQUESTED.

    pynetdicom would choose by the acceptor's order. A sender lists first the syntax that its object
    is in, and often cannot transcode.
    """
    supported_syntaxes = {
        context.abstract_syntax: context.transfer_syntax
        for context in association.acceptor.supported_contexts
    }
    for context in _get_proposed_contexts(association):
        supported = supported_syntaxes.get(context.abstract_syntax)
        if supported and len(context.transfer_syntax) > 1:
            selected = next((each for each in context.transfer_syntax if each in supported), None)
            if selected:
                context.transfer_syntax = [selected]


def list_refused_contexts(association: Association) -> list[RefusedContext]:
    """Return the distinct refused contexts of an association, those of storage classes first."""
    results = {context.context_id: context.result for context in association.rejected_contexts}
    refused_contexts = dict.fromkeys(
        RefusedContext(
            str(context.abstract_syntax),
            tuple(map(str, context.transfer_syntax[:_MAX_LISTED_SYNTAXES]))
            if results[context.context_id] == _TRANSFER_SYNTAXES_NOT_SUPPORTED
            else (),
        )
        for context in _get_proposed_contexts(association)
        if context.context_id in results
    )
    return sorted(refused_contexts, key=lambda context: context.class_uid not in SYNTAXES_BY_CLASS)


def _get_proposed_contexts(association: Association) -> list[PresentationContext]:
    return cast(A_ASSOCIATE, association.requestor.primitive).presentation_context_definition_list


def _describe_uid(value: str) -> str:
    name = UID(value).name
    return value if name == value else f"{name} ({value})"
