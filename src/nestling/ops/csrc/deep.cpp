// The deep memory along whole sequences: one task takes one head of one row through all of its chunks.
// Training saves the state once a span. The backward pass replays each span, keeping its pieces, then undoes them.
#include "call.h"
#include "deep_piece.h"

namespace nestling {
namespace {

constexpr int kMaxPiece = 32;  // Work inside a piece grows with its square, so longer chunks are cut.

// One head's state, [M,P] each, or the whole batch's. The velocity may be null.
struct State {
  float *change, *anchor, *velocity;

  State at(Index start) const { return {offset(change, start), offset(anchor, start), offset(velocity, start)}; }
};

// The inputs, or their gradients.
struct Arrays {
  float *q, *k, *v, *rate, *decay, *momentum, *w_in, *w_out, *readout;
  State state;
};

struct Problem : Sequences {
  int dim, hidden;
  Index chunk_size, period, span, checkpoint_count;
  Rule rule;
  Arrays in;
  const int64_t* clock;
  float* checkpoints;

  explicit Problem(const Call& call)
      : Sequences(call, "q"),
        dim(call.features("q", 3)),
        hidden(call.features("w_in", 3)),
        chunk_size(Index(call.option("chunk_size"))),
        period(Index(call.option("period"))),
        span(Index(call.option("span"))),
        checkpoint_count(span > 0 ? (length - 1) / span : 0),
        rule(read_rule(call)),
        in(arrays(call, "", {})),
        clock(call.integers("clock", {batch})) {
    if (chunk_size < 1 || period < 1 || period % chunk_size) throw std::invalid_argument("bad chunk lengths");
    checkpoints = call.floats("checkpoints", {batch, heads, checkpoint_count, saved_parts(), rule.memories, flat()});
  }

  Index flat() const { return 2 * Index(dim) * hidden; }
  Index state_size() const { return rule.memories * flat(); }
  Index saved_parts() const { return in.momentum ? 2 : 1; }
  Shape vectors() const { return {batch, length, heads, dim}; }
  Shape scalars() const { return {batch, length, heads}; }
  Shape state_shape() const { return {batch, heads, rule.memories, flat()}; }
  double operations() const { return 16.0 * batch * length * heads * state_size(); }

  static Rule read_rule(const Call& call) {
    Rule rule{call.option("erase") != 0, call.option("self_target") != 0, call.option("read_each_token") != 0,
              float(call.option("max_rate")), int(call.size("w_in", 1)), {}};
    const char* names[kProjections] = {"q_memory", "k_memory", "v_memory", "rate_memory", "decay_memory"};
    for (int j = 0; j < kProjections; ++j) {
      const int m = rule.memory_of[j] = int(call.option(names[j]));
      if (m < 0 || m >= rule.memories || rule.memories > kMaxMemories || (m && j >= kRate && !call.has("readout"))) {
        throw std::invalid_argument("the weights do not fit the adaptive projections");
      }
    }
    return rule;
  }

  // The weights' shapes start with `rows`.
  Arrays arrays(const Call& call, const std::string& prefix, const Shape& rows) const {
    auto weights = [&](const char* name, const Shape& tail) {
      Shape shape = rows;
      shape.insert(shape.end(), tail.begin(), tail.end());
      return call.floats(prefix + name, shape);
    };
    return {call.floats(prefix + "q", vectors()),
            call.floats(prefix + "k", vectors()),
            call.floats(prefix + "v", vectors()),
            call.floats(prefix + "rate", scalars()),
            call.floats(prefix + "decay", scalars()),
            call.has("momentum") ? call.floats(prefix + "momentum", scalars()) : nullptr,
            weights("w_in", {heads, rule.memories, dim, hidden}),
            weights("w_out", {heads, rule.memories, hidden, dim}),
            call.has("readout") ? weights("readout", {heads, 2, dim}) : nullptr,
            state(call, prefix)};
  }

  State state(const Call& call, const std::string& prefix) const {
    return {call.floats(prefix + "change", state_shape()), call.floats(prefix + "anchor", state_shape()),
            call.has("momentum") ? call.floats(prefix + "velocity", state_shape()) : nullptr};
  }

  Weights memory(float* flat_memories, int m) const { return Weights::at(offset(flat_memories, m * flat()), dim, hidden); }

  Weights trained(const Arrays& arrays, Index head, int m) const {
    const Index at = (head * rule.memories + m) * dim * hidden;
    return {{arrays.w_in + at, dim, hidden}, {arrays.w_out + at, hidden, dim}};
  }
};

// How a row's real tokens fall into pieces and spans.
struct Plan {
  struct Cut {
    size_t first;  // Index into `times`
    int tokens;
    bool resets, opens_main, opens_all;

    bool opens(int memory) const { return memory == 0 ? opens_main : opens_all; }
  };

  std::vector<Index> times;
  std::vector<Cut> cuts;
  std::vector<size_t> spans{0};  // Each span's first cut. Later spans open every chunk, so they need no saved anchor.
  Index clock;

  Plan(const Problem& p, Index row) : clock((p.clock[row] % p.period + p.period) % p.period) {
    for (Index t = 0; t < p.length; ++t) {
      if (!p.is_real(row, t)) continue;
      if (p.resets(row, t)) clock = 0;
      const bool opens = clock % p.chunk_size == 0;
      if (opens || cuts.empty() || cuts.back().tokens == kMaxPiece) {
        const bool span_is_full = p.span > 0 && !cuts.empty() && Index(times.size() - cuts[spans.back()].first) >= p.span;
        if (clock == 0 && span_is_full) spans.push_back(cuts.size());
        cuts.push_back({times.size(), 0, p.resets(row, t), opens, clock == 0});
      }
      times.push_back(t), ++cuts.back().tokens;
      clock = (clock + 1) % p.period;
    }
  }

  // The cut whose starting change becomes a memory's final anchor, or cuts.size() if the old anchor stays.
  size_t last_opening(int memory) const {
    for (size_t i = cuts.size(); i-- > 0;) {
      if (cuts[i].opens(memory)) return i;
    }
    return cuts.size();
  }
};

class Head {
 public:
  Head(const Problem& problem, Scratch& scratch, Index row, Index head)
      : p(problem), scratch_(scratch), row_(row), head_(head), index_(row * p.heads + head), plan_(p, row),
        given_(p.in.state.at(index_ * p.state_size())), readout_(offset(p.in.readout, head * 2 * p.dim)) {
    for (int m = 0; m < p.rule.memories; ++m) last_opening_[m] = plan_.last_opening(m);
  }

  Index final_clock() const { return plan_.clock; }

  void forward(float* out, float* surprise, State results) {
    const State next = results.at(index_ * p.state_size());
    State now = given_;
    float* anchored = scratch_.take(p.state_size());
    Piece piece;
    for (size_t i = 0, span = 1; i < plan_.cuts.size(); ++i) {
      Scratch::Scope scope(scratch_);
      if (span < plan_.spans.size() && plan_.spans[span] == i) copy_matrices(checkpoint(span++), now);
      now = starting_state(i, now);
      for (int m = 0; m < p.rule.memories; ++m) {
        if (i == last_opening_[m]) copy(next.anchor + m * p.flat(), now.change + m * p.flat(), p.flat());
      }
      run(piece, i, now, anchored, &next);
      now = next;
      each_token(i, [&](int t, Index token) {
        copy(out + token * p.dim, piece.output()[t], p.dim);
        surprise[token] = piece.surprise(t);
      });
    }
    if (plan_.cuts.empty()) copy_matrices(next, given_);
    for (int m = 0; m < p.rule.memories; ++m) {
      if (keeps_anchor(m)) copy(next.anchor + m * p.flat(), given_.anchor + m * p.flat(), p.flat());
    }
    p.clear_padding(out, p.dim, row_, head_);
    p.clear_padding(surprise, 1, row_, head_);
  }

  // The gradients of the results may be null.
  void backward(const Arrays& d, float* d_out, State d_results) {
    const State d_state = d.state.at(index_ * p.state_size()), d_final = d_results.at(index_ * p.state_size());
    Matrices d_memories[kMaxMemories];
    start_gradients(d, d_state, d_final, d_memories);
    std::vector<Piece> pieces;
    for (size_t span = plan_.spans.size(), end = plan_.cuts.size(); span-- > 0; end = plan_.spans[span]) {
      Scratch::Scope scope(scratch_);
      const size_t first = plan_.spans[span];
      pieces.resize(std::max(pieces.size(), end - first));
      replay(pieces.data(), first, end, span ? checkpoint(span) : given_);
      for (size_t i = end; i-- > first;) {
        undo(pieces[i - first], i, d, d_out, d_memories);
        for (int m = 0; m < p.rule.memories; ++m) {
          if (plan_.cuts[i].opens(m)) pass_anchor_gradient(d_memories[m]);
          if (i == last_opening_[m]) add_memory(d_state.change, d_final.anchor, m);
        }
        if (plan_.cuts[i].resets) copy_matrices(d_state, {});
      }
    }
    for (int m = 0; m < p.rule.memories; ++m) {
      add(d_memories[m].trained.in.data, d_memories[m].anchored.in.data, p.flat() / 2);
      add(d_memories[m].trained.out.data, d_memories[m].anchored.out.data, p.flat() / 2);
      if (keeps_anchor(m)) add_memory(d_state.anchor, d_final.anchor, m);
    }
    for (float* array : {d.q, d.k, d.v}) p.clear_padding(array, p.dim, row_, head_);
    for (float* array : {d.rate, d.decay, d.momentum}) p.clear_padding(array, 1, row_, head_);
  }

 private:
  bool keeps_anchor(int m) const { return last_opening_[m] == plan_.cuts.size(); }

  // A change followed by a velocity, if there is momentum.
  State side_by_side(float* data) const { return {data, nullptr, p.in.momentum ? data + p.state_size() : nullptr}; }

  State checkpoint(size_t span) const {
    return side_by_side(p.checkpoints + (index_ * p.checkpoint_count + span - 1) * p.saved_parts() * p.state_size());
  }

  void copy_matrices(State to, State from) const {
    copy_or_zero(to.change, from.change, p.state_size());
    if (to.velocity) copy_or_zero(to.velocity, from.velocity, p.state_size());
  }

  void add_memory(float* to, const float* from, int m) const {
    if (from) add(to + m * p.flat(), from + m * p.flat(), p.flat());
  }

  State starting_state(size_t cut, State now) {
    if (!plan_.cuts[cut].resets) return now;
    float* zeros = scratch_.zeros(p.state_size());
    return {zeros, nullptr, p.in.momentum ? zeros : nullptr};
  }

  // visit(position in the piece, index in the per-token arrays)
  template <class Visit>
  void each_token(size_t cut, Visit visit) const {
    const Plan::Cut& c = plan_.cuts[cut];
    for (int t = 0; t < c.tokens; ++t) visit(t, p.token(row_, plan_.times[c.first + t], head_));
  }

  // move(a piece's own floats, the same in the whole batch's arrays, how many)
  template <class Move>
  void pair_up(size_t cut, const Tokens& tokens, const Arrays& arrays, Move move) const {
    each_token(cut, [&](int t, Index token) {
      move(tokens.q[t], arrays.q + token * p.dim, p.dim);
      move(tokens.k()[t], arrays.k + token * p.dim, p.dim);
      move(tokens.v()[t], arrays.v + token * p.dim, p.dim);
      move(tokens.logits.rate + t, arrays.rate + token, 1);
      move(tokens.logits.decay + t, arrays.decay + token, 1);
      if (arrays.momentum) move(tokens.logits.momentum + t, arrays.momentum + token, 1);
    });
  }

  // Memories that get new anchored weights put them in `anchored`; the others keep those of the piece before.
  void run(Piece& piece, size_t cut, State now, float* anchored, const State* next) {
    Matrices results[kMaxMemories];
    for (int m = 0; m < p.rule.memories; ++m) {
      Matrices& memory = memories_[m];
      memory.trained = p.trained(p.in, head_, m);
      memory.change = p.memory(now.change, m), memory.velocity = p.memory(now.velocity, m);
      if (plan_.cuts[cut].opens(m) || cut == 0) {
        const Weights anchor = plan_.cuts[cut].opens(m) ? memory.change : p.memory(given_.anchor, m);
        memory.anchored = p.memory(anchored, m);
        combine(memory.anchored.in.data, 1.f, memory.trained.in.data, 1.f, anchor.in.data, p.flat() / 2);
        combine(memory.anchored.out.data, 1.f, memory.trained.out.data, 1.f, anchor.out.data, p.flat() / 2);
      }
      if (next) results[m].change = p.memory(next->change, m), results[m].velocity = p.memory(next->velocity, m);
    }
    const Tokens tokens = Tokens::take(scratch_, plan_.cuts[cut].tokens, p.dim, p.in.momentum != nullptr);
    pair_up(cut, tokens, p.in, [](float* own, const float* all, int n) { std::copy_n(all, n, own); });
    piece.forward(scratch_, p.rule, tokens, readout_, memories_, next ? results : nullptr);
  }

  void replay(Piece* pieces, size_t first, size_t end, State now) {
    for (size_t i = first; i < end; ++i) {
      const bool is_last = i + 1 == end;
      const State next = is_last ? State{} : side_by_side(scratch_.take(p.saved_parts() * p.state_size()));
      run(pieces[i - first], i, starting_state(i, now), scratch_.take(p.state_size()), is_last ? nullptr : &next);
      now = next;
    }
  }

  // The anchor's gradient serves as the running one of the anchored weights.
  void start_gradients(const Arrays& d, State d_state, State d_final, Matrices* d_memories) const {
    copy_matrices(d_state, d_final);
    std::fill_n(d_state.anchor, p.state_size(), 0.f);
    for (float* weights : {d.w_in, d.w_out}) std::fill_n(weights + index_ * p.state_size() / 2, p.state_size() / 2, 0.f);
    if (d.readout) std::fill_n(d.readout + index_ * 2 * p.dim, 2 * p.dim, 0.f);
    for (int m = 0; m < p.rule.memories; ++m) {
      d_memories[m] = {p.trained(d, index_, m), p.memory(d_state.anchor, m), p.memory(d_state.change, m),
                       p.memory(d_state.velocity, m)};
    }
  }

  void undo(const Piece& piece, size_t cut, const Arrays& d, float* d_out, const Matrices* d_memories) {
    Scratch::Scope scope(scratch_);
    const Mat d_reading = scratch_.like(piece.output());
    each_token(cut, [&](int t, Index token) { copy_or_zero(d_reading[t], offset(d_out, token * p.dim), p.dim); });
    float* d_readout = offset(d.readout, index_ * 2 * p.dim);
    const Tokens d_tokens = piece.backward(scratch_, p.rule, d_reading, readout_, d_readout, d_memories);
    pair_up(cut, d_tokens, d, [](const float* own, float* all, int n) { std::copy_n(own, n, all); });
  }

  // Where a chunk opens, anchored = trained + change.
  static void pass_anchor_gradient(const Matrices& d) {
    auto pass = [](Mat anchored, float* trained, float* change) {
      fill(anchored.data, anchored.size(), [=](Index j) {
        const Vec gradient = load(anchored.data + j);
        store(trained + j, load(trained + j) + gradient), store(change + j, load(change + j) + gradient);
        return Vec(0.f);
      });
    };
    pass(d.anchored.in, d.trained.in.data, d.change.in.data);
    pass(d.anchored.out, d.trained.out.data, d.change.out.data);
  }

  const Problem& p;
  Scratch& scratch_;
  const Index row_, head_, index_;
  const Plan plan_;
  const State given_;
  const float* readout_;
  size_t last_opening_[kMaxMemories];
  Matrices memories_[kMaxMemories];
};

}  // namespace

void deep(const Call& call) {
  const Problem p(call);
  float *out = call.floats("out", p.vectors()), *surprise = call.floats("surprise", p.scalars());
  const State results = p.state(call, "new_");
  int64_t* clock = call.integers("new_clock", {p.batch});
  call.parallel(p.batch * p.heads, p.operations(), [&](Index task, Scratch& scratch) {
    Head head(p, scratch, task % p.batch, task / p.batch);
    head.forward(out, surprise, results);
    if (task < p.batch) clock[task] = head.final_clock();
  });
}

void deep_backward(const Call& call) {
  const Problem p(call);
  const Arrays d = p.arrays(call, "d_", {p.batch});
  float* d_out = call.optional_floats("d_out", p.vectors());
  const State d_results{call.optional_floats("d_new_change", p.state_shape()),
                        call.optional_floats("d_new_anchor", p.state_shape()),
                        call.optional_floats("d_new_velocity", p.state_shape())};
  call.parallel(p.batch * p.heads, 3 * p.operations(), [&](Index task, Scratch& scratch) {
    Head(p, scratch, task % p.batch, task / p.batch).backward(d, d_out, d_results);
  });
}

}  // namespace nestling
