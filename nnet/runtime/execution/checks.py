from nnet.runtime.inputs import check_ivector_use as check_ivector_use
