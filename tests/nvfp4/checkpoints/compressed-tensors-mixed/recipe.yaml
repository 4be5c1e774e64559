default_stage:
  default_modifiers:
    QuantizationModifier:
      config_groups:
        channel:
          targets: ['re:.*[qkv]_proj$']
          weights: {num_bits: 8, type: float, symmetric: true, group_size: null, strategy: channel,
            dynamic: false, observer: memoryless_minmax}
          input_activations: {num_bits: 8, type: float, symmetric: true, group_size: null,
            strategy: token, dynamic: true}
          output_activations: null
          format: null
        tensor:
          targets: ['re:.*o_proj$']
          weights: {num_bits: 8, type: float, symmetric: true, group_size: null, strategy: tensor,
            dynamic: false, observer: memoryless_minmax}
          input_activations: null
          output_activations: null
          format: null
        block:
          targets: ['re:.*down_proj$']
          weights:
            num_bits: 8
            type: float
            symmetric: true
            group_size: null
            strategy: block
            block_structure: [16, 64]
            dynamic: false
            observer: memoryless_minmax
          input_activations: null
          output_activations: null
          format: null
        nvfp4:
          targets: ['re:.*(gate|up)_proj$']
          weights: {num_bits: 4, type: float, symmetric: true, group_size: 16, strategy: tensor_group,
            dynamic: false, scale_dtype: torch.float8_e4m3fn, observer: memoryless_minmax}
          input_activations: null
          output_activations: null
          format: null
      targets: [Linear]
      ignore: [lm_head]
      bypass_divisibility_checks: false
      requires_calibration_data: false
