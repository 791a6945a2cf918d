// A parameter that is its own only copy. Every format of weights has these members:
//   Param, Master       the formats of the tensor that the model sees, and of the one beside it if HAS_MASTER
//   decode, encode      between the two Raws and a Number
#pragma once
#include "../common/noise.h"
#include "plain.h"

template <class Param, class Master> struct RawWeights {
    typename Param::Raw param;
    typename Master::Raw master;
};

template <class Visible> struct Weights {
    typedef Visible Param;
    typedef Plain<F32> Master;
    typedef RawWeights<Param, Master> Raw;
    typedef typename Param::Number Number;
    enum { HAS_MASTER = 0 };

    static Number decode(Raw raw, NoiseKeys) { return Param::template decode<Number>(raw.param); }
    static Raw encode(Number value, const OPFORGE_LOCAL ElementNoise& noise) { return {Param::encode(value, noise), Floats()}; }
};
