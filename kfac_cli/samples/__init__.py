"""A layer's inputs and gradients as samples, and the sums over them.

A batch has N examples, and a layer is applied at T positions of each: the tokens of a sequence,
or the pixels of a convolution's output. One position of one example is a sample. It has an input
a [in] and a gradient g [out] of the loss with respect to the layer's output.

A mask marks some samples as padding, and the others are called real. No array is read whole: the
sums are planned as tasks over ranges of samples, which threads or other machines then run.
"""
