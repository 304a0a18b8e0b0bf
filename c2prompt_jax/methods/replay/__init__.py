"""Methods whose clients replay exemplars or prototypes of their earlier classes."""
