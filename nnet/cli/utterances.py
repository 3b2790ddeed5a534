from nnet.outcomes import Outcomes as Outcomes
