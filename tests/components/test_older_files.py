"""Components as earlier versions of Kaldi wrote them."""

import pytest

from nnet.components import Component

OLDER = {
    "<SigmoidComponent> <Dim> 2 <ValueAvg> [ ] <DerivAvg> [ ] <Count> 0 </SigmoidComponent>": [0.5, 0.5],
    "<NoOpComponent> <Dim> 2 <ValueAvg> [ ] <DerivAvg> [ ] <Count> 0 </NoOpComponent>": [0, 0],
    "<DropoutComponent> <Dim> 2 <DropoutProportion> 0.5 </DropoutComponent>": [0, 0],
    "<NormalizeComponent> <Dim> 2 <ValueAvg> [ ] <DerivAvg> [ ] <Count> 0 </NormalizeComponent>": [0, 0],
    "<AffineComponent> <LearningRate> 0.1 <LinearParams> [ 1 2 ] <BiasParams> [ 3 ] "
    "<IsGradient> F </AffineComponent>": [3],
    "<NaturalGradientAffineComponent> <LearningRate> 0.1 <LinearParams> [ 1 2 ] <BiasParams> [ 3 ] <RankIn> 20 "
    "<RankOut> 80 <UpdatePeriod> 4 <NumSamplesHistory> 2000 <Alpha> 4 <MaxChangePerSample> 0 <IsGradient> F "
    "<UpdateCount> 1 <ActiveScalingCount> 0 <MaxChangeScaleStats> 0 <NaturalGradientAffineComponent>": [3],
}


@pytest.mark.parametrize("text", OLDER)
def test_older_tokens(text):
    assert Component.from_bytes(text.encode())([[0, 0]])[0].tolist() == OLDER[text]
