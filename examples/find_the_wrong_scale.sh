#!/bin/sh
# Dumps a small ATB model in fp16 and in W8A8, where one layer has a wrong dequantisation scale, and finds that layer.
# It needs tensortap on PATH, make and g++. The model runs on the stand-in for libatb, so no Ascend card is needed.
#
#   sh examples/find_the_wrong_scale.sh [LAYER [FACTOR]]
set -eu
layer=${1:-5} factor=${2:-1.2}
stand_in=$(cd "$(dirname "$0")/../tests/atb/standin" && pwd)
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cd "$work"
make -sC "$stand_in" OUT="$work/bin" "$work/bin/decoder"

tensortap llm dump --exec "bin/decoder" --type model tensor -er 2,2 -o float >/dev/null
tensortap llm dump --exec "bin/decoder --w8a8 --wrong-scale $layer --factor $factor" --type model tensor -er 2,2 \
    -o w8a8 >/dev/null

echo "The scale of the down projection in layer $layer is $factor times what it should be."
echo
# A finding gives the exit status 1.
tensortap llm compare -gp float/msit_dump_*/tensors/0_*/2/ -mp w8a8/msit_dump_*/tensors/0_*/2/ -o report || [ $? = 1 ]
head -n 2 report/msit_cmp_report_*.csv
