"""Three ordinary programs that know nothing of hotloop, and the benchmark that records, remixes and replays them."""
