"""Which modules move to which worker, and how they get there and back."""
