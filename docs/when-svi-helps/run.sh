#!/bin/sh
# Makes this folder's results. Usage: sh run.sh PLANETOID_FOLDER NEW_FOLDER
set -eu
planetoid=$1 out=$2 here=$(dirname "$0")
export OMP_NUM_THREADS=1

compare() {
  name=$1 data=$2
  shift 2
  svi-ext compare --data "$planetoid/$data" --seeds 3 --out "$out/$name-$data" "$@"
}
kipf="--hidden 16 --scale-features rows --optimizer adam --lr 0.01 --momentum 0.9 --epochs 200"
untuned="$kipf --warm-start 0 --rates"

for data in Cora CiteSeer; do
  compare default $data --rates 0.1 0.3 1
  compare kipf $data $kipf --rates 0.03 0.1 0.3
done
compare default PubMed --rates 0.1 0.3
compare kipf PubMed $kipf --rates 0.03 0.1

for data in Cora CiteSeer PubMed; do
  compare tanh $data $untuned --activation tanh
done
compare wide Cora $untuned --hidden 64
compare norm Cora $untuned --norm batch
compare sgd Cora $untuned --optimizer sgd --lr 1

python "$here/collect.py" "$out"
cp "$out/kipf-Cora/curves.png" "$here/kipf-cora.png"
python "$here/dead_units.py" "$planetoid/Cora" > "$here/dead_units.txt"
