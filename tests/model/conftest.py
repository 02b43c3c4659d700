import pytest

from tests.support.oracle import small_twins


@pytest.fixture(scope="session")
def twins():
    """torchvision's ResNet-18 model and our checkpoint of it. Tests must not change them."""
    return small_twins("fasterrcnn_resnet18_fpn")
