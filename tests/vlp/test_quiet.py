import logging

import pytest
import torch

from vlp.quiet import quiet_transformers


@pytest.mark.skipif(torch.cuda.is_available(), reason="DeepSpeed warns only where it finds no GPU")
def test_deepspeed_does_not_warn_of_a_missing_gpu_while_transformers_works(monkeypatch, caplog):
    from deepspeed.accelerator import real_accelerator

    monkeypatch.delenv("DS_ACCELERATOR", raising=False)
    monkeypatch.setattr(logging.getLogger("DeepSpeed"), "handlers", [caplog.handler])

    def printed():
        caplog.clear()
        monkeypatch.setattr(real_accelerator, "ds_accelerator", None)
        real_accelerator.get_accelerator()
        return caplog.text

    with quiet_transformers():
        assert not printed()
    assert "Setting accelerator to CPU" in printed()
