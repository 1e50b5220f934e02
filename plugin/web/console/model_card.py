"""Showing a model card without its training frames."""

from pathlib import Path

from markdown_it import MarkdownIt
from markupsafe import Markup

from monai_bundle.inference.manifest import CARD_FRAMES_PATH
from plugin.core.errors import NotFoundError


def render_model_card(bundle_directory: Path) -> Markup:
    """Return the card as HTML, without the image of training frames. Raw HTML in it is escaped."""
    path = bundle_directory / "docs/README.md"
    source = path.read_text("utf-8", "replace") if path.exists() else "It has no card."
    markdown = MarkdownIt("js-default")
    tokens = markdown.parse(source)
    for token in tokens:
        if not token.children:
            continue
        token.children = [
            child
            for child in token.children
            if f"docs/{child.attrs.get('src')}" != CARD_FRAMES_PATH
        ]
        for child in token.children:
            if child.type == "image":
                child.attrs["src"] = f"/models/{bundle_directory.name}/{child.attrs['src']}"
    return Markup(markdown.renderer.render(tokens, markdown.options, {}))


def get_card_image_path(bundle_directory: Path, name: str) -> Path:
    """Return the path of `name`.png. Raise NotFoundError if it is missing or shows frames."""
    relative_path = f"docs/{name}.png"
    path = bundle_directory / relative_path
    if relative_path == CARD_FRAMES_PATH or not path.is_file():
        raise NotFoundError("This model card has no such image.")
    return path
