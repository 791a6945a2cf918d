// A 16-bit parameter that is a pure function of an fp32 master.
#pragma once
#include "weights.h"

template <class Visible> struct Mastered {
    typedef Visible Param;
    typedef Plain<F32> Master;
    typedef RawWeights<Param, Master> Raw;
    enum { HAS_MASTER = 1 };

    static typename Param::Raw param_of(Floats master, NoiseKeys keys) {
        return Param::encode(master, MasterNoise{keys.master, master});
    }

    // A parameter that its master does not explain was written from outside, and wins.
    static Floats decode(Raw raw, NoiseKeys keys) {
        const Floats param = Param::template decode<Floats>(raw.param);
        return Param::template decode<Floats>(param_of(raw.master, keys)) == param ? raw.master : param;
    }

    static Raw encode(Floats value, const OPFORGE_LOCAL ElementNoise& noise) {
        return {param_of(value, noise.keys), value};
    }
};
