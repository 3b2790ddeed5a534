import numpy as np
import pytest

import nnet
from nnet.components import Component, component_types
from nnet.components.contract import base
from nnet.devices import kernel
from nnet.errors import ConfigError
from nnet.formats.text.config import parse_config
from nnet.xconfig import expand
from nnet.xconfig.layer import LAYER_TYPES, layer_type
from nnet.xconfig.parts import keep

BUILT_IN = [name for name, kind in component_types().items() if kind.__module__.startswith("nnet.")]


def expanded(text, folder=None):
    return [line.text for line in expand(parse_config("input name=input dim=4\n" + text, "x", folder))][1:]


def test_a_users_component_gets_its_input_dimension_and_runs(monkeypatch):
    monkeypatch.setattr(base, "_types", dict(base._types))

    class CubeComponent(Component):
        @kernel
        def function(x):
            return x * x * x

    text = "input name=input dim=1\ncomponent-layer name=a type=CubeComponent input=Append(0, 1)\noutput name=output"
    assert nnet.Network.from_config(text).compute([[1], [2]]).tolist() == [[1, 8], [8, 8]]


def test_later_layers_see_its_output_dimension():
    assert expanded("component-layer name=a type=PnormComponent output-dim=2\nno-op-component name=b")[:3] == [
        "component name=a type=PnormComponent output-dim=2 input-dim=4",
        "component-node name=a component=a input=input",
        "component name=b type=NoOpComponent dim=2",
    ]


def test_a_file_is_found_beside_the_xconfig(tmp_path):
    (tmp_path / "a b.mat").write_text("[ 1 2 3 4 0 ]")
    lines = expanded(
        "component-layer name=a type=FixedAffineComponent matrix=a b.mat\nno-op-component name=b", tmp_path
    )
    assert lines[2].endswith("dim=1")


def as_text(value):
    return ",".join(map(str, value)) if isinstance(value, list | tuple | np.ndarray) else str(value)


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_type_can_be_a_layer(name):
    kind = component_types()[name]
    options = {key: value for key, value in kind.random_config(np.random.default_rng(0)).items() if value is not None}
    wanted = kind(**options)
    keys = [key for key in options if not (key in ("dim", "input_dim") and options[key] == wanted.input_dim)]
    settings = " ".join(f'{key.replace("_", "-")}="{as_text(options[key])}"' for key in keys)
    text = f"input name=input dim={wanted.input_dim}\ncomponent-layer name=a type={name} {settings}"
    made = Component.from_config(expand(parse_config(text, "x"))[1])
    assert (made.type, made.input_dim, made.output_dim) == (name, wanted.input_dim, wanted.output_dim)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("component-layer name=a", "component-layer needs type="),
        ("component-layer name=a type=MineComponent", "unknown component type 'MineComponent'.*--import"),
        ("component-layer name=a type=TanhComponent dim=3", "takes 3 columns, but the input has 4"),
        ("component-layer name=a type=TanhComponent blok-dim=2", "did you mean 'block-dim'"),
        ("component name=a type=TanhComponent\nrelu-layer name=b", "write 'component-layer name=NAME type=TYPE'"),
        ("relu-layer name=a input=Append(\u22121, 0)", "MINUS SIGN"),
        ("relu\u2011layer name=a", "NON-BREAKING HYPHEN"),
    ],
)
def test_mistakes(text, message):
    with pytest.raises(ConfigError, match=f"^x:2: .*{message}"):
        expanded(text)


def test_a_users_layer_may_use_numpy_scalars(monkeypatch):
    monkeypatch.setitem(LAYER_TYPES, "my-layer", None)  # so that it is removed afterwards

    @layer_type("my-layer", {"dropout-proportion": np.float32(0.5), "test-mode": np.False_})
    def mine(x):
        return x.add("", keep("DropoutComponent", x.input, x.pick("dropout-proportion test-mode"), {"a": np.True_}))

    assert expanded("my-layer name=a")[0].endswith("dropout-proportion=0.5 test-mode=false a=true")
