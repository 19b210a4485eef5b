"""What the activities share: the call pipeline, the row scheduler and the write ledger.

Its words are in the glossary of docs/architecture.md. Throughout, `shared` is the `BatchContext` of the batch at hand.
"""
