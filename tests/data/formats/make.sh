#!/bin/bash
# Writes Kaldi's own forms of feats.txt, ali.txt and post.txt into the working directory.
set -euo pipefail
PATH=$KALDI_BIN:$PATH
here=$(dirname "$0")

copy-feats "ark:$here/feats.txt" ark:feats.ark
for method in 1 2 3 5; do # automatic, CM, CM2, CM3
  copy-feats --compress --compression-method=$method ark:feats.ark ark:compressed$method.ark
  copy-feats ark:compressed$method.ark ark:expanded$method.ark
done
compute-cmvn-stats ark:feats.ark ark:doubles.ark
matrix-sum-rows ark:feats.ark ark:vectors.ark
copy-vector ark:vectors.ark ark,t:vectors.txt
copy-int-vector "ark:$here/ali.txt" ark:ali.ark
copy-post "ark:$here/post.txt" ark:post.ark
ali-to-post ark:ali.ark ark:one-hot.ark
feat-to-len ark:feats.ark ark:labels.ark

egs() { # targets, compress, output: minibatches of two chunks of four frames, from the first utterance
  subset-feats --n=1 ark:feats.ark ark:- |
    nnet3-get-egs --num-pdfs=200 --num-frames=4 --left-context=1 --right-context=1 --compress=false ark:- "ark:$1" ark:- |
    nnet3-merge-egs --minibatch-size=1:2 --compress="$2" ark:- "ark:$3"
}
egs post.ark false soft.egs
egs one-hot.ark false one-hot.egs
egs one-hot.ark true compressed.egs
nnet3-copy-egs ark:soft.egs ark,t:soft.egs.txt

for name in plain chain; do
  gmm-init-mono "$here/$name.topo" 1 - /dev/null | copy-transition-model --binary=true - $name.trans
  copy-transition-model --binary=false $name.trans $name.trans.txt
done
