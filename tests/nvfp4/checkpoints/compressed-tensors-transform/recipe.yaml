default_stage:
  default_modifiers:
    QuIPModifier:
      requires_calibration_data: false
      rotations: [v]
      transform_type: hadamard
      targets: Linear
      randomize: false
      learnable: false
      precision: torch.float64
      transform_block_size: 16
      ignore: lm_head
      transform_config:
        config_groups:
          v:
            type: hadamard
            apply:
            - targets: [Linear]
              location: input
              inverse: false
              ignore: [lm_head]
            - targets: [Linear]
              location: weight_input
              inverse: true
              ignore: [lm_head]
            randomize: false
            requires_grad: false
            head_dim: 16
            precision: torch.float64
    QuantizationModifier:
      targets: [Linear]
      ignore: [lm_head]
      scheme: NVFP4A16
      bypass_divisibility_checks: false
      requires_calibration_data: false
