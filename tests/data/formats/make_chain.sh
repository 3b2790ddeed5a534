#!/bin/bash
# Writes small FSTs and chain egs, made by Kaldi's programs, into the working directory.
set -euo pipefail
PATH=$KALDI_BIN:$PATH
here=$(realpath "$(dirname "$0")")
out=$PWD
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cd "$work"

printf '<eps> 0\na 1\nü 2\nc 7\n' > symbols
printf '2 0 a ü 0.5\n2 1 <eps> c\n0 0 ü <eps> -1.25\n0 3 c c 2\n1 0.75\n0\n' |
  fstcompile --keep_state_numbering --{i,o}symbols=symbols --keep_{i,o}symbols - "$out/vector.fst"
fstconvert --fst_type=const "$out/vector.fst" "$out/const.fst"
fstconvert --fst_type=const --fst_align "$out/vector.fst" "$out/const-aligned.fst"
fstproject "$out/vector.fst" | fstconvert --fst_type=compact_acceptor - "$out/compact.fst"
fstproject "$out/vector.fst" | fstconvert --fst_type=compact_acceptor --fst_align - "$out/compact-aligned.fst"

# Three phones, and two utterances of 24 frames.
cat > topo <<END
<Topology> <TopologyEntry> <ForPhones> 1 2 3 </ForPhones>
<State> 0 <ForwardPdfClass> 0 <SelfLoopPdfClass> 1 <Transition> 0 0.5 <Transition> 1 0.5 </State> <State> 1 </State>
</TopologyEntry> </Topology>
END
gmm-init-mono topo 2 0.mdl tree
printf 'a 1 2 3\nb 3 2 1\nc 2 2 1 3\n' | chain-est-phone-lm --no-prune-ngram-order=2 ark:- lm.fst
chain-make-den-fst tree 0.mdl lm.fst "$out/den.fst" normalization.fst
for key in a b; do
  echo "$key ["
  for t in $(seq 24); do echo "$t -0.$t"; done
  echo "]"
done > feats
printf 'a 1 6 ; 2 9 ; 3 9\nb 3 9 ; 2 6 ; 1 9\n' > phones
printf 'a [ 0.2 0.4 0.6 0.8 1 1 1 0 ]\nb [ 1 1 1 1 1 1 1 1 ]\n' > weights
printf 'a 1 2 3\nb 3 2 1\n' > text
printf '0 0 1 1\n0 0 2 2\n0 0 3 3\n0\n' | fstcompile - L.fst

context="--left-context=1 --right-context=1 --frame-subsampling-factor=3"
supervise() { chain-get-supervision --frame-subsampling-factor=3 "$@" tree 0.mdl ark:phones ark:-; }
split_up() { nnet3-chain-get-egs $context --num-frames=24 "$@" normalization.fst ark:feats ark:- ark:-; }
supervise | split_up --compress=false --deriv-weights-rspecifier=ark:weights > "$out/constrained.cegs"
supervise --convert-to-pdfs=false | split_up --transition-model=0.mdl > "$out/unconstrained.cegs"
compile-train-graphs --transition-scale=0 --self-loop-scale=0 tree 0.mdl L.fst ark:text ark:- |
  nnet3-chain-e2e-get-egs $context --num-frames=24 normalization.fst ark:feats ark:- 0.mdl "ark:$out/e2e.cegs"
cd "$out"
for kind in constrained unconstrained e2e; do
  nnet3-chain-merge-egs --minibatch-size=2 ark:$kind.cegs ark:$kind-merged.cegs
  nnet3-chain-copy-egs ark:$kind.cegs ark,t:$kind.cegs.txt
  nnet3-chain-copy-egs ark:$kind-merged.cegs ark,t:$kind-merged.cegs.txt
done
