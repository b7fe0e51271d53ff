"""(K + λI)⁻¹ for many right-hand sides. ``base`` has the interface, and ``choice`` picks one of its kinds."""
