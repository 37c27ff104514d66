"""The kinds of label. Each is one object that reads its labels, moves them with the pixels and hands them to a loss."""
