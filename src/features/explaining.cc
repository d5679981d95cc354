#include "features/explaining.h"

#include <utility>

#include "explain/explain.h"
#include "features/sleep/survey.h"

namespace warmalloc::internal {

std::vector<ChunkInfo> list_chunks(const CoreState& state) {
  std::vector<ChunkInfo> chunks;
  for (const auto& arena : state.arenas.all()) arena->list(chunks);
  const PageTable& pages = state.context.memory.pages;
  if (pages.asleep_bytes() > 0) chunks = awake_parts(chunks, pages);
  for (ChunkInfo& chunk : chunks) {
    const Range start{chunk.address, chunk.address};
    chunk.is_small = chunk.is_small || state.context.describe_memory(MemoryEvent::Kind::mapped, start).is_small;
  }
  return chunks;
}

void Explainer::set_notes_callback(Allocator::NotesCallback callback) {
  // The old callback is destroyed with `other`, after the lock is let go.
  auto other = callback ? std::make_shared<const Allocator::NotesCallback>(std::move(callback)) : nullptr;
  const Locked locked(core_.lock());
  notes_callback_.swap(other);
}

Explanation Explainer::explain(const OutOfMemory::Details& refusal) {
  core_.require_device();
  std::shared_ptr<const Allocator::NotesCallback> take_notes;
  {
    const Locked locked(core_.lock());
    take_notes = notes_callback_;
  }
  const FrameworkNotes notes = take_notes != nullptr ? (*take_notes)() : FrameworkNotes();
  return internal::explain(survey(refusal), notes);
}

OutOfMemory Explainer::with_report(const OutOfMemory& refusal) {
  const Survey whole = survey(refusal.details());
  return {whole.figures, internal::explain(whole).text};
}

Survey Explainer::survey(const OutOfMemory::Details& refusal) {
  const Locked locked(core_.lock());
  Survey survey = core_.survey(refusal);
  const CoreState& state = core_.state();
  survey.chunks = list_chunks(state);
  survey.open_elsewhere = state.context.pending.exported_bytes();
  for (const auto& [place, extent] : state.context.memory.pages.extents_in(kAllAddresses)) {
    if (survey.seams.empty() || survey.seams.back() != place.begin) survey.seams.push_back(place.begin);
    survey.seams.push_back(place.end);
  }
  survey.log = copy_log(state.arenas.policy(), state.live);
  return survey;
}

}  // namespace warmalloc::internal
