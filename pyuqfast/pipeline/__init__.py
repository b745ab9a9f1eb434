"""The one object under `Scorer`: a model, its options, and the policy that judges its estimates."""
