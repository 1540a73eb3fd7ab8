/* Arithmetic on one group of elements. It is included once for each REAL. */

FUNCTION void NAMED(load)(REAL *lanes, u32 type, const void *base, u64 i, int n) {
  if (type == F32) {
    LOAD(float, lanes, (const float *)base + i, n);
  } else if (type == F64) {
    LOAD(double, lanes, (const double *)base + i, n);
  } else {
    u16 narrow[LANES];
    LOAD(u16, narrow, (const u16 *)base + i, n);
    if (type == F16) {
      float wide[LANES];
      widen_halves(wide, narrow);
      EACH(j) lanes[j] = wide[j];
    } else {
      EACH(j) lanes[j] = widen_bfloat(narrow[j]);
    }
  }
}

FUNCTION void NAMED(store)(u32 type, void *base, u64 i, const REAL *lanes, int n) {
  if (type == F32) {
    STORE(float, (float *)base + i, lanes, n);
  } else if (type == F64) {
    STORE(double, (double *)base + i, lanes, n);
  } else {
    u16 narrow[LANES];
    if (type == F16) {
      float wide[LANES];
      EACH(j) wide[j] = (float)lanes[j];
      narrow_halves(narrow, wide);
    } else {
      EACH(j) narrow[j] = narrow_bfloat((float)lanes[j]);
    }
    STORE(u16, (u16 *)base + i, narrow, n);
  }
}

FUNCTION void NAMED(copy)(const struct copy *c, u64 i, REAL scale, int accumulate) {
  const int n = lanes_below(c->extent.len, i);
  REAL values[LANES];
  if (c->from) {
    NAMED(load)(values, c->extent.from_type, c->from, i, n);
    if (accumulate) {
      REAL old[LANES];
      NAMED(load)(old, c->extent.to_type, c->to, i, n);
      EACH(j) values[j] += old[j];
    }
    EACH(j) values[j] *= scale;
  } else {
    EACH(j) values[j] = 0;
  }
  NAMED(store)(c->extent.to_type, c->to, i, values, n);
}

/* The operations, and their order, are those of torch.optim.AdamW. */
FUNCTION void NAMED(update)(const struct update *u, u64 i, const struct rates *rates,
                            struct correction correction) {
  const int n = lanes_below(u->extent.len, i);
  const REAL decay = (REAL)(1 - rates->lr * u->weight_decay), eps = (REAL)rates->eps;
  const REAL rest1 = (REAL)(1 - rates->beta1), rest2 = (REAL)(1 - rates->beta2);
  const REAL beta2 = (REAL)rates->beta2;
  const u32 moments = sizeof(REAL) == 8 ? F64 : F32;
  const REAL step_size = (REAL)correction.step_size, root = (REAL)correction.root;
  REAL p[LANES], g[LANES], m[LANES], v[LANES];
  NAMED(load)(m, moments, u->average, i, n);
  NAMED(load)(v, moments, u->square_average, i, n);
  NAMED(load)(g, u->extent.from_type, u->gradient, i, n);
  NAMED(load)(p, u->extent.to_type, u->parameter, i, n);
  EACH(j) {
    m[j] += rest1 * (g[j] - m[j]);
    v[j] = v[j] * beta2 + rest2 * g[j] * g[j];
    p[j] = p[j] * decay - step_size * m[j] / (SQRT(v[j]) / root + eps);
  }
  NAMED(store)(moments, u->average, i, m, n);
  NAMED(store)(moments, u->square_average, i, v, n);
  NAMED(store)(u->extent.to_type, u->parameter, i, p, n);
}

#undef REAL
#undef SQRT
#undef NAMED
