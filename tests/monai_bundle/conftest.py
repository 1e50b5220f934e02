import pytest
import torch


@pytest.fixture
def untrained_timm(monkeypatch):
    """Makes timm build models with seeded random weights, so that nothing is downloaded."""
    import timm

    create_model = timm.create_model

    def create_untrained_model(name, **options):
        torch.manual_seed(0)
        return create_model(name, **options | {"pretrained": False})

    monkeypatch.setattr(timm, "create_model", create_untrained_model)
