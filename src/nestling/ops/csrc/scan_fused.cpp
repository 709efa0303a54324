// The linear recurrence with one decay a token and b = k:  S = alpha S + k w^T,  w = v + S^T a.
// Each token costs one sweep over the state, which applies the last token's write and reads for this one.
// The backward pass needs no states: it sweeps the state's gradient back, then the transposed state forward.
#include "product.h"
#include "scan.h"

namespace nestling::linear {
namespace {

constexpr size_t kAnchorSpacing = 64;
constexpr float kNothingKept = 1e-7f;  // A decay below float32's precision

// state = keep state + x y^T
struct Write {
  float keep;
  const float *x, *y;
};

// Applies a write, then reads with one or two vectors: readings[r] = readers[r]^T state.
template <int Reads, int Vectors = kRegisters / 4>
void sweep(Mat state, Write write, const float* const* readers, float* const* readings, int col = 0) {
  const Index width = state.cols;
  const float* reader[2] = {readers[0], readers[1]};
  for (; col + Vectors * kLanes <= width; col += Vectors * kLanes) {
    Vec totals[Reads][Vectors];
    NESTLING_UNROLL
    for (int j = 0; j < Reads * Vectors; ++j) totals[j / Vectors][j % Vectors] = 0.f;
    const float* y = write.y + col;
    float* row = state.data + col;
    for (Index i = 0, rows = state.rows; i < rows; ++i, row += width) {
      const Vec x = write.x[i], weights[2] = {reader[0][i], reader[Reads - 1][i]};
      NESTLING_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        const Vec value = fma(x, load(y + j * kLanes), load(row + j * kLanes) * write.keep);
        store(row + j * kLanes, value);
        NESTLING_UNROLL
        for (int r = 0; r < Reads; ++r) totals[r][j] = fma(weights[r], value, totals[r][j]);
      }
    }
    NESTLING_UNROLL
    for (int j = 0; j < Reads * Vectors; ++j) {
      store(readings[j / Vectors] + col + j % Vectors * kLanes, totals[j / Vectors][j % Vectors]);
    }
  }
  if constexpr (Vectors > 1) {
    if (col < width) sweep<Reads, Vectors / 2>(state, write, readers, readings, col);
  }
}

// Applies `first` and adds the outer product of `second`. Then d_w = k^T state, and each row of `d_k` [K,lanes] gets
// partial sums of state w.
template <int Vectors = 8>
void sweep_gradient(Mat state, Write first, Write second, const float* k, const float* w, float* d_w, float* d_k,
                    int col = 0) {
  const Index width = state.cols;
  for (; col + Vectors * kLanes <= width; col += Vectors * kLanes) {
    Vec totals[Vectors];
    NESTLING_UNROLL
    for (int j = 0; j < Vectors; ++j) totals[j] = 0.f;
    const float *y1 = first.y + col, *y2 = second.y + col, *values = w + col;
    float* row = state.data + col;
    for (Index i = 0, rows = state.rows; i < rows; ++i, row += width) {
      const Vec x1 = first.x[i], x2 = second.x[i], key = k[i];
      Vec across = col ? load(d_k + i * kLanes) : Vec(0.f);
      NESTLING_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        const int at = j * kLanes;
        const Vec value = fma(x2, load(y2 + at), fma(x1, load(y1 + at), load(row + at) * first.keep));
        store(row + at, value);
        totals[j] = fma(key, value, totals[j]), across = fma(load(values + at), value, across);
      }
      store(d_k + i * kLanes, across);
    }
    NESTLING_UNROLL
    for (int j = 0; j < Vectors; ++j) store(d_w + col + j * kLanes, totals[j]);
  }
  if constexpr (Vectors > 1) {
    if (col < width) sweep_gradient<Vectors / 2>(state, first, second, k, w, d_w, d_k, col);
  }
}

// One token's inputs. Its a is `eraser` times `erase`: with beta, k times -beta alpha.
struct Token {
  Index at;
  bool resets;
  float alpha, beta, erase;
  const float *q, *k, *v, *eraser;

  Token(const Head& h, size_t i) : at(h.p.token(h.row, h.times[i], h.head)), resets(h.p.resets(h.row, h.times[i])) {
    const Arrays& in = h.p.in;
    alpha = std::exp(in.g[at]), beta = in.beta ? in.beta[at] : 1.f, erase = in.beta ? -beta * alpha : in.a ? 1.f : 0.f;
    q = in.q + at * h.p.key_dim, k = in.k + at * h.p.key_dim, v = in.v + at * h.p.value_dim;
    eraser = in.a ? in.a + at * h.p.key_dim : k;
  }
};

// A state whose latest write waits for the next sweep.
class Stream {
 public:
  Stream(const Head& h, Mat state)
      : state_(state), erases_(h.p.in.a || h.p.in.beta), blank_(h.scratch.zeros(std::max(state.rows, state.cols))),
        waiting_{1.f, blank_, blank_}, first(h.scratch.take(state.cols)), second(h.scratch.zeros(state.cols)) {}

  // Fills `first` and, if the rule erases, `second` with readings of the state before a token.
  void read(bool resets, const float* first_reader, const float* second_reader) {
    if (resets) std::fill_n(state_.data, state_.size(), 0.f), waiting_ = {1.f, blank_, blank_};
    const float* readers[2] = {first_reader, second_reader};
    float* readings[2] = {first, second};
    erases_ ? sweep<2>(state_, waiting_, readers, readings) : sweep<1>(state_, waiting_, readers, readings);
  }

  void write(Write write) { waiting_ = write; }
  void finish() { read(false, blank_, blank_); }

 private:
  const Mat state_;
  const bool erases_;
  const float* const blank_;
  Write waiting_;

 public:
  float *const first, *const second;
};

void fetch(const Head& h, Index i, int width, std::initializer_list<const float*> arrays) {
  if (i < 0 || i >= Index(h.times.size())) return;
  const Index at = h.p.token(h.row, h.times[i], h.head) * width;
  for (const float* array : arrays) {
    if (array) prefetch_row(array + at, width);
  }
}

// Write G for the gradient of the state after a token, without that token's own read.
class Backward {
 public:
  Backward(const Head& head, const Arrays& d, const float* d_out, const float* written)
      : h(head), p(head.p), scratch(head.scratch), d(d), keys(p.key_dim), values(p.value_dim), d_out_(d_out),
        written_(written), blank_(scratch.zeros(std::max(keys, values))), k_dots_(scratch.take(Index(h.times.size()))) {}

  // Takes G back to the initial state. Leaves the gradient of w in d.v, and that of k as the write's key in d.k.
  void sweep_back(Mat gradient) {
    Write read{1.f, blank_, blank_}, erasure = read;  // What the token after this one adds to G
    float *decayed_q = scratch.take(keys), *a = scratch.take(keys), *partial = scratch.take(Index(keys) * kLanes);
    for (size_t i = h.times.size(); i-- > 0;) {
      fetch(h, Index(i) - kLookAhead, keys, {p.in.q, p.in.k, p.in.a, d.k});
      fetch(h, Index(i) - kLookAhead, values, {written_, d_out_, d.v});
      fetch(h, Index(i) - kLookAhead, 1, {p.in.g, p.in.beta});
      const Token t(h, i);
      const float *w = written_ + t.at * values, *d_o = d_out(t);
      float *d_w = d.v + t.at * values, *d_k = d.k + t.at * keys;
      sweep_gradient(gradient, read, erasure, t.k, w, d_w, partial);
      if ((i + 1) % kAnchorSpacing == 0 && i + 1 < h.times.size()) anchors_.push_back(turned(gradient));
      for (int j = 0; j < keys; j += 4) {
        const float* sums = partial + j * kLanes;
        sum4(load(sums), load(sums + kLanes), load(sums + 2 * kLanes), load(sums + 3 * kLanes), d_k + j);
      }
      k_dots_[i] = dot(t.k, d_k, keys);
      add_scaled(d_w, dot(t.q, t.k, keys), d_o, values);
      add_scaled(d_k, dot(w, d_o, values), t.q, keys);
      scale(decayed_q, t.alpha, t.q, keys), scale(a, t.erase, t.eraser, keys);
      read = {t.alpha, decayed_q, d_o}, erasure = {1.f, a, d_w};
      if (t.resets) std::fill_n(gradient.data, gradient.size(), 0.f), read = erasure = {1.f, blank_, blank_};
    }
    sweep_gradient(gradient, read, erasure, blank_, blank_, scratch.take(values), partial);
    anchors_.push_back(turned(gradient));
  }

  // The decay's gradient comes from following <G,S> along the tokens. That running sum cancels, so it leaves out the
  // terms that no decay scales, and it starts afresh from a saved G now and then, and wherever nothing is kept.
  void sweep_forward() {
    const Mat state = turned(p.state(p.in.state, h.row, h.head));
    Stream stream(h, state);
    double overlap = 0;
    for (size_t i = 0; i < h.times.size(); ++i) {
      fetch(h, i + kLookAhead, keys, {p.in.q, p.in.k, p.in.a, d.q, d.k, d.a});
      fetch(h, i + kLookAhead, values, {p.in.v, written_, d_out_, d.v});
      fetch(h, i + kLookAhead, 1, {p.in.g, p.in.beta, d.g, d.beta});
      const Token t(h, i);
      const float *w = written_ + t.at * values, *d_o = d_out(t);
      float* d_w = d.v + t.at * values;
      stream.read(t.resets, d_o, d_w);
      stream.write({t.alpha, w, t.k});
      if (i % kAnchorSpacing == 0) overlap = dot(anchors_.back().data, state.data, state.size()), anchors_.pop_back();
      const float* d_a = stream.second;
      const float d_erase = dot(t.eraser, d_a, keys);
      const double d_g = t.resets || t.alpha < kNothingKept ? 0 : overlap - t.erase * d_erase;
      overlap = d_g - t.alpha * dot(t.q, stream.first, keys) + k_dots_[i];
      combine(d.q + t.at * keys, t.alpha, stream.first, dot(w, d_o, values), t.k, keys);
      d.g[t.at] = float(d_g);
      if (d.a) copy(d.a + t.at * keys, d_a, keys);
      if (d.beta) {
        d.g[t.at] += t.erase * d_erase;
        d.beta[t.at] = dot(d_w, t.v, values) - t.alpha * d_erase;
        add_scaled(d.k + t.at * keys, t.erase, d_a, keys);
        scale(d_w, t.beta, d_w, values);
      }
    }
  }

 private:
  const float* d_out(const Token& t) const { return d_out_ ? d_out_ + t.at * values : blank_; }

  Mat turned(Mat matrix) const {
    const Mat result = scratch.take(matrix.cols, matrix.rows);
    transpose(result, matrix);
    return result;
  }

  const Head& h;
  const Problem& p;
  Scratch& scratch;
  const Arrays& d;
  const int keys, values;
  const float *d_out_, *written_, *blank_;
  float* k_dots_;             // k^T G w for each token
  std::vector<Mat> anchors_;  // G^T before every kAnchorSpacing-th token, the latest first
};

}  // namespace

void forward_fused(const Head& h, float* out, Mat final, float* written) {
  const Problem& p = h.p;
  const int keys = p.key_dim, values = p.value_dim;
  copy(final.data, p.state(p.in.state, h.row, h.head).data, final.size());
  Stream stream(h, final);
  for (size_t i = 0; i < h.times.size(); ++i) {
    fetch(h, i + kLookAhead, keys, {p.in.q, p.in.k, p.in.a});
    fetch(h, i + kLookAhead, values, {p.in.v, out, written});
    fetch(h, i + kLookAhead, 1, {p.in.g, p.in.beta});
    const Token t(h, i);
    float* w = written + t.at * values;
    stream.read(t.resets, t.q, t.eraser);
    combine(w, t.beta, t.v, t.erase, stream.second, values);
    combine(out + t.at * values, t.alpha, stream.first, dot(t.q, t.k, keys), w, values);
    stream.write({t.alpha, t.k, w});
  }
  stream.finish();
}

void backward_fused(const Head& h, const Arrays& d, const float* d_out, Mat d_state, const float* written) {
  Backward backward(h, d, d_out, written);
  backward.sweep_back(d_state);
  backward.sweep_forward();
}

}  // namespace nestling::linear
