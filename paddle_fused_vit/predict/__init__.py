"""From pictures to answers: finding, decoding, running and judging."""
