"""The Triton back end. It has not yet run on a GPU: tests run it under Triton's interpreter."""
