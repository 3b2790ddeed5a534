import re

import nnet
from nnet.graph.drawing import dot

XCONFIG = """
input name=input dim=4
relu-batchnorm-layer name=tdnn1 dim=8 input=Append(-2, 0, 2)
tdnnf-layer name=tdnnf2 dim=8 bottleneck-dim=2 time-stride=3
fast-lstm-layer name=lstm cell-dim=6 delay=-3
output-layer name=output dim=5
"""


def test_a_layer_is_one_box_and_an_edge_names_its_frames():
    text = dot(nnet.Network.from_config(XCONFIG).topology)
    boxes = {name: re.sub("</?b>", "", label).split() for name, label in re.findall(r'"(\S+)" \[label=<(.*?)>,', text)}
    assert list(boxes) == ["input", "tdnn1", "tdnnf2", "lstm", "output"]
    assert boxes["tdnn1"] == ["tdnn1", "Affine,", "RectifiedLinear,", "BatchNorm", "8"]
    assert boxes["tdnnf2"][1:3] == ["Tdnn(-3,0),", "Tdnn(0,3),"] and boxes["lstm"][-1] == "6"
    assert re.findall(r'"(\S+)" -> "(\S+)" \[label=" ?(.*)"\]', text) == [
        ("input", "tdnn1", "t-2, t, t+2"),
        ("tdnn1", "tdnnf2", "t, t scaled by 0.66"),
        ("tdnnf2", "lstm", ""),
        ("lstm", "lstm", "t-3"),
        ("lstm", "output", ""),
    ]
