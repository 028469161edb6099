"""The bar of loading follows the log level."""

import logging

import jax
import pytest

from jetstream_pt import kernels, weights
from jetstream_pt.config import EngineConfig
from jetstream_pt.weights import progress
from tests.tiny import save_tiny_model


@pytest.mark.parametrize(
    ("level", "at_start", "in_update"),
    [(logging.INFO, True, True), (logging.WARNING, False, False), (logging.NOTSET, True, False)],
)
def test_the_bar_is_shown_as_an_info_message_is(tmp_path, monkeypatch, caplog, capsys, level, at_start, in_update):
    caplog.set_level(logging.WARNING)
    caplog.set_level(level, "jetstream_pt")
    delayed = progress.tqdm
    monkeypatch.setattr(progress, "tqdm", lambda **options: delayed(**options | {"delay": 0}))
    config = EngineConfig(model_id=str(save_tiny_model(tmp_path)))
    source, target = weights.settled(weights.open_model(config)), kernels.pick_target(jax.devices()[:1], config)
    for staged, shown in ((False, at_start), (True, in_update)):
        weights.load_model(source, config, target, staged=staged)
        assert ("Loading weights" in capsys.readouterr().err) == shown
