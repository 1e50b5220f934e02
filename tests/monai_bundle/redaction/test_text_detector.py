"""The shipped detector of burned-in text, and its training."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from safetensors.torch import load_file

from monai_bundle.frames.loader import load_frame
from monai_bundle.redaction.text_detector import TextNetwork, find_text
from testkit.processes import invoke_command
from testkit.requirements import require_data


@pytest.mark.parametrize(("colour", "size"), [("white", 13), ("yellow", 18), ("#d0d0d0", 28)])
def test_find_text_covers_name_in_unseen_font_on_real_mucosa(colour, size):
    for path in sorted(require_data("whole-exams/exam-a").iterdir())[::6]:
        image = Image.fromarray(load_frame(path))
        strokes = Image.new("L", image.size)
        font = ImageFont.load_default(size)
        ImageDraw.Draw(strokes).text((120, 200), "QUIXOTE, Zebedee 1931-05-17", 255, font)
        image.paste(colour, mask=strokes)
        mask = find_text(np.asarray(image))
        assert mask[np.asarray(strokes) > 128].mean() > 0.98
        assert mask.mean() < 0.2


def test_pretrain_text_writes_loadable_weights(drawn, tmp_path):
    path = tmp_path / "text.safetensors"
    invoke_command("pretrain-text", drawn / "normal/n0", "--out", path, "--steps", 20)
    assert not TextNetwork().load_state_dict(load_file(path)).missing_keys
