import os

import pytest

from orchestrator.patching import patch_attribute, patch_environment


class Base:
    @staticmethod
    def get_value():
        return "original"


class Derived(Base):
    pass


@pytest.mark.parametrize("owner", [Base, Derived, Derived()])
def test_patch_attribute_restores_namespace(owner):
    namespace = dict(vars(owner))
    with patch_attribute(owner, "get_value", lambda: "patched"):
        assert owner.get_value() == "patched"
    assert dict(vars(owner)) == namespace


def test_patch_attribute_raises_for_missing_name():
    with pytest.raises(AttributeError, match="renamed"), patch_attribute(Base, "renamed", None):
        pass


def test_patch_environment_restores_variables(monkeypatch):
    monkeypatch.setenv("TEST_EXISTING", "original")
    with patch_environment({"TEST_EXISTING": "patched", "TEST_NEW": "patched"}):
        assert os.environ["TEST_EXISTING"] == os.environ["TEST_NEW"] == "patched"
    assert (os.environ["TEST_EXISTING"], os.environ.get("TEST_NEW")) == ("original", None)
