// The linear recurrence over a batch: one task for each head of each row.
#include "scan.h"

namespace nestling {
namespace {

using namespace linear;

Head head_of(const Problem& p, Index task, Scratch& scratch) {
  return {p, scratch, task % p.batch, task / p.batch, p.real_times(task % p.batch)};
}

}  // namespace

void scan(const Call& call) {
  const Problem p(call);
  float* written = call.floats("written", p.per_token(p.value_dim));
  float *out = call.floats("out", p.per_token(p.out_dim())), *finals = call.floats("final", p.state_shape());
  call.parallel(p.batch * p.heads, p.operations(), [&](Index task, Scratch& scratch) {
    const Head h = head_of(p, task, scratch);
    const Mat final = p.state(finals, h.row, h.head);
    p.clear_padding(out, p.out_dim(), h.row, h.head);
    if (h.times.empty()) return copy(final.data, p.state(p.in.state, h.row, h.head).data, final.size());
    p.is_fused() ? forward_fused(h, out, final, written) : forward_general(h, out, final, written);
  });
}

void scan_backward(const Call& call) {
  const Problem p(call);
  float* written = call.floats("written", p.per_token(p.value_dim));
  const Arrays d = p.arrays(call, "d_");
  float* d_out = call.optional_floats("d_out", p.per_token(p.out_dim()));
  float* d_final = call.optional_floats("d_final", p.state_shape());
  call.parallel(p.batch * p.heads, 4 * p.operations(), [&](Index task, Scratch& scratch) {
    const Head h = head_of(p, task, scratch);
    const Mat d_state = p.state(d.state, h.row, h.head);
    copy_or_zero(d_state.data, offset(d_final, p.state_at(h.row, h.head)), d_state.size());
    if (!h.times.empty()) {
      p.is_fused() ? backward_fused(h, d, d_out, d_state, written) : backward_general(h, d, d_out, d_state, written);
    }
    for (float* array : {d.k, d.a, d.b}) p.clear_padding(array, p.key_dim, h.row, h.head);
    p.clear_padding(d.q, p.query_dim(), h.row, h.head);
    p.clear_padding(d.v, p.value_dim, h.row, h.head);
    p.clear_padding(d.g, p.decay_dim, h.row, h.head);
    p.clear_padding(d.beta, 1, h.row, h.head);
  });
}

}  // namespace nestling
