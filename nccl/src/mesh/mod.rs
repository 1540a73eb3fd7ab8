//! A world split along named axes.
